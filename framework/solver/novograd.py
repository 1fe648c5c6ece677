"""The NovoGrad optimizer, with the formulas of apex's FusedNovoGrad."""

from torch import Tensor

from framework.distributed.dtensor import local_shard
from framework.registry import OPTIMIZERS
from framework.solver.layerwise import LayerwiseOptimizer, Members
from framework.solver.optimizers import Groups


@OPTIMIZERS.register("novograd")
class NovoGrad(LayerwiseOptimizer):
    """NovoGrad: momentum on gradients that are each divided by a running average of their own norm."""

    def __init__(
        self,
        params: Groups,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
    ) -> None:
        options = {"reg_inside_moment": reg_inside_moment, "grad_averaging": grad_averaging}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options)

    def _update(self, members: Members, gradient_norms: Tensor) -> None:
        for (weight, group), norm in zip(members, gradient_norms, strict=True):
            state, (beta1, beta2) = self._advance_state(weight, "exp_avg"), group["betas"]
            state["norm"] = (beta2 * state.get("norm", norm).square() + (1 - beta2) * norm.square()).sqrt()
            divisor = state["norm"] / (1 - beta2 ** state["steps"]) ** 0.5 + group["eps"]
            values, gradient, mean = (
                local_shard(weight),
                local_shard(weight.grad),
                local_shard(state["exp_avg"]).mul_(beta1),
            )
            share = 1 - beta1 if group["grad_averaging"] else 1
            correction = 1 - beta1 ** state["steps"]
            if group["reg_inside_moment"]:
                mean.add_((gradient / divisor).add_(values, alpha=group["weight_decay"]), alpha=share)
                update = mean / correction
            else:
                update = (mean.add_(gradient, alpha=share) / (correction * divisor)).add_(
                    values, alpha=group["weight_decay"]
                )
            values.sub_(update, alpha=group["lr"])
