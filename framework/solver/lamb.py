"""The LAMB optimizer, with the formulas of apex's FusedLAMB."""

import torch
from torch import Tensor

from framework.distributed.dtensor import global_norms, local_shard
from framework.registry import OPTIMIZERS
from framework.solver.layerwise import LayerwiseOptimizer, Members
from framework.solver.optimizers import Groups


@OPTIMIZERS.register("lamb")
class Lamb(LayerwiseOptimizer):
    """LAMB: AdamW's update of clipped gradients, rescaled to the weight's norm for each tensor with weight decay."""

    def __init__(
        self,
        params: Groups,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm)

    def _update(self, members: Members, gradient_norms: Tensor) -> None:
        limit = self.defaults["max_grad_norm"]
        clip_divisor = (gradient_norms.norm() / limit).clamp(min=1) if limit else 1
        updates = []
        for weight, group in members:
            state, (beta1, beta2) = self._advance_state(weight, "exp_avg", "exp_avg_sq"), group["betas"]
            gradient = local_shard(weight.grad) / clip_divisor
            mean = local_shard(state["exp_avg"]).lerp_(gradient, 1 - beta1)
            square = local_shard(state["exp_avg_sq"]).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            denominator = (square / (1 - beta2 ** state["steps"])).sqrt_().add_(group["eps"])
            updates.append(update := torch.empty_like(weight))
            torch.div(mean / (1 - beta1 ** state["steps"]), denominator, out=local_shard(update))
            local_shard(update).add_(local_shard(weight), alpha=group["weight_decay"])
        weight_norms, update_norms = global_norms([*(weight for weight, _ in members), *updates]).chunk(2)
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        for (weight, group), update, ratio in zip(members, updates, ratios, strict=True):
            local_shard(weight).sub_(local_shard(update).mul_(ratio if group["weight_decay"] else 1), alpha=group["lr"])
