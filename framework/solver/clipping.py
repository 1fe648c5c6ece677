"""Gradient clipping."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from framework.distributed.dtensor import global_norms, is_dtensor, local_shard


@dataclass(frozen=True)
class Clipping:
    """Clips gradients in place.

    Attributes:
        kind: `full_model` limits the norm of all gradients together, `norm` each tensor's, and `value` each element.
    """

    kind: str
    limit: float
    norm_type: float

    def apply(self, weights: Sequence[nn.Parameter]) -> None:
        if any(map(is_dtensor, weights)):
            self._apply_to_shards([weight.grad for weight in weights if weight.grad is not None])
        elif self.kind == "value":
            nn.utils.clip_grad_value_(weights, self.limit)
        elif self.kind == "full_model":
            nn.utils.clip_grad_norm_(weights, self.limit, self.norm_type)
        else:
            for weight in weights:
                nn.utils.clip_grad_norm_(weight, self.limit, self.norm_type)

    def _apply_to_shards(self, gradients: list[torch.Tensor]) -> None:
        """Clips gradients of which some are sharded.

        PyTorch's own takes a collective a tensor, and fails on an empty shard's maximum.
        """
        if self.kind == "value":
            for gradient in gradients:
                local_shard(gradient).clamp_(-self.limit, self.limit)
            return
        kinds = [[each for each in gradients if is_dtensor(each) == is_sharded] for is_sharded in (True, False)]
        gradients = [*kinds[0], *kinds[1]]
        sizes = torch.cat([global_norms(kind, self.norm_type) for kind in kinds if kind])
        if self.kind == "full_model":
            sizes = sizes.norm(self.norm_type).expand_as(sizes)
        for gradient, factor in zip(gradients, (self.limit / (sizes + 1e-6)).clamp(max=1), strict=True):
            local_shard(gradient).mul_(factor)
