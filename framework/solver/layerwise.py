"""The base class of LAMB and NovoGrad, which scale each tensor's update by a norm of that tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.distributed.dtensor import global_norms
from framework.solver.optimizers import Groups

Members = list[tuple[Any, dict[str, Any]]]  # each parameter that has a gradient, with its group


class LayerwiseOptimizer(Optimizer):
    """Computes every gradient's norm, over all shards under FSDP, and hands them to a subclass's `_update`."""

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

    def _update(self, members: Members, gradient_norms: Tensor) -> None:
        raise NotImplementedError

    def _advance_state(self, weight: Tensor, *moments: str) -> dict[str, Any]:
        """Returns a parameter's state with its step count increased. The `moments` start at zero."""
        state = self.state[weight]
        if not state:
            state.update({name: torch.zeros_like(weight) for name in moments}, steps=0)
        state["steps"] += 1
        return state
