"""Gradient clipping."""

from dataclasses import dataclass

from torch import nn

from framework.distributed.dtensor import global_norms, is_sharded, local_shard


@dataclass(frozen=True)
class Clipping:
    """Clips a model's gradients in place.

    Attributes:
        kind: `full_model` limits the norm of all gradients together, `norm` each tensor's, and `value` each element.
    """

    kind: str
    limit: float
    norm_type: float

    def apply(self, model: nn.Module) -> None:
        if self.kind == "value":
            nn.utils.clip_grad_value_(model.parameters(), self.limit)
        elif is_sharded(model):
            self._apply_to_shards(model)
        elif self.kind == "full_model":
            nn.utils.clip_grad_norm_(model.parameters(), self.limit, self.norm_type)
        else:
            for weight in model.parameters():
                nn.utils.clip_grad_norm_(weight, self.limit, self.norm_type)

    def _apply_to_shards(self, model: nn.Module) -> None:
        """Clips sharded gradients. PyTorch's own takes a collective a tensor, and fails on an empty shard's maximum."""
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        sizes = global_norms(gradients, self.norm_type)
        if self.kind == "full_model":
            sizes = sizes.norm(self.norm_type).expand_as(sizes)
        for gradient, factor in zip(gradients, (self.limit / (sizes + 1e-6)).clamp(max=1), strict=True):
            local_shard(gradient).mul_(factor)
