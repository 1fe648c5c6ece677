"""Sharpness-aware minimisation (Foret and others, 2021), around any other optimizer."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework import OPTIMIZERS


@OPTIMIZERS.register("sam", closure=True)
class Sam(Optimizer):
    """Has `base` step by the gradient at the point that lies `rho` further up the present gradient."""

    def __init__(self, base: Annotated[Optimizer, OPTIMIZERS], rho: float = 0.05) -> None:
        super().__init__(base.param_groups, base.defaults)
        self.base, self.rho = base, rho
        self.param_groups, self.state = base.param_groups, base.state

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> None:  # type: ignore[override]
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        scale = self.rho / (torch.nn.utils.get_total_norm([weight.grad for weight in weights]) + 1e-12)
        starts = [weight.clone() for weight in weights]
        for weight in weights:
            weight.add_(weight.grad * scale)
        closure()
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        self.base.step()

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)
        self.param_groups, self.state = self.base.param_groups, self.base.state  # loading replaces both
