"""LAMB and NovoGrad, which size each tensor's step by a norm of that tensor. They follow apex's formulas."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.distributed.dtensor import global_norms, local_shard
from framework.registry import OPTIMIZERS
from framework.solver.optimizers import Groups


class _Layerwise(Optimizer):
    def __init__(self, params: Groups, **defaults: Any) -> None:
        if not all(0 <= beta < 1 for beta in defaults["betas"]):
            raise ValueError(f"betas run from 0 to under 1, unlike {defaults['betas']}")
        if negative := [name for name, value in defaults.items() if name != "betas" and value < 0]:
            raise ValueError(f"{negative[0]} is negative")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        members = [(weight, group) for group in self.param_groups for weight in group["params"]]
        members = [(weight, group) for weight, group in members if weight.grad is not None]
        if members:
            with torch.no_grad():
                self._update(members, global_norms([weight.grad for weight, _ in members]))
        return loss

    def _update(self, members: list[tuple[Any, dict[str, Any]]], gradient_norms: Tensor) -> None:
        raise NotImplementedError

    def _counted(self, weight: Tensor, *moments: str) -> dict[str, Any]:
        state = self.state[weight]
        if not state:
            state.update({name: torch.zeros_like(weight) for name in moments}, steps=0)
        state["steps"] += 1
        return state


@OPTIMIZERS.register("lamb")
class Lamb(_Layerwise):
    """AdamW's update of clipped gradients, scaled for each tensor that has weight decay to that tensor's norm."""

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

    def _update(self, members: list[tuple[Any, dict[str, Any]]], gradient_norms: Tensor) -> None:
        limit = self.defaults["max_grad_norm"]
        excess = (gradient_norms.norm() / limit).clamp(min=1) if limit else 1
        updates = []
        for weight, group in members:
            state, (beta1, beta2) = self._counted(weight, "exp_avg", "exp_avg_sq"), group["betas"]
            gradient = local_shard(weight.grad) / excess
            mean = local_shard(state["exp_avg"]).lerp_(gradient, 1 - beta1)
            square = local_shard(state["exp_avg_sq"]).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            spread = (square / (1 - beta2 ** state["steps"])).sqrt_().add_(group["eps"])
            updates.append(update := torch.empty_like(weight))
            torch.div(mean / (1 - beta1 ** state["steps"]), spread, out=local_shard(update))
            local_shard(update).add_(local_shard(weight), alpha=group["weight_decay"])
        of_weights, of_updates = global_norms([*(weight for weight, _ in members), *updates]).chunk(2)
        ratios = torch.where((of_weights > 0) & (of_updates > 0), of_weights / of_updates, 1)
        for (weight, group), update, ratio in zip(members, updates, ratios, strict=True):
            local_shard(weight).sub_(local_shard(update).mul_(ratio if group["weight_decay"] else 1), alpha=group["lr"])


@OPTIMIZERS.register("novograd")
class NovoGrad(_Layerwise):
    """Momentum on gradients that are divided by a running norm of their own tensor."""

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

    def _update(self, members: list[tuple[Any, dict[str, Any]]], gradient_norms: Tensor) -> None:
        for (weight, group), norm in zip(members, gradient_norms, strict=True):
            state, (beta1, beta2) = self._counted(weight, "exp_avg"), group["betas"]
            state["norm"] = (beta2 * state.get("norm", norm).square() + (1 - beta2) * norm.square()).sqrt()
            divisor = state["norm"] / (1 - beta2 ** state["steps"]) ** 0.5 + group["eps"]
            values, gradient, mean = (
                local_shard(weight),
                local_shard(weight.grad),
                local_shard(state["exp_avg"]).mul_(beta1),
            )
            share, correction = 1 - beta1 if group["grad_averaging"] else 1, 1 - beta1 ** state["steps"]
            if group["reg_inside_moment"]:
                mean.add_((gradient / divisor).add_(values, alpha=group["weight_decay"]), alpha=share)
                update = mean / correction
            else:
                update = (mean.add_(gradient, alpha=share) / (correction * divisor)).add_(
                    values, alpha=group["weight_decay"]
                )
            values.sub_(update, alpha=group["lr"])
