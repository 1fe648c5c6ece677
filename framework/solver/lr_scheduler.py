"""Applies a learning-rate schedule, with warm-up, to an optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class Scheduler:
    """Sets each group's learning rate to its base value times `factor(step, length)` times the warm-up's factor.

    It steps as PyTorch's schedulers do, but can also jump to any step of a run of any length. If something else changes
    a group's learning rate, the base value changes in proportion, so the change lasts.
    """

    def __init__(
        self, optimizer: Optimizer, factor: Callable[[int, int], float], warmup_iters: int, warmup_factor: float
    ) -> None:
        self.optimizer = optimizer
        self._factor = factor
        self._warmup_iters, self._warmup_factor = warmup_iters, warmup_factor
        self._base_rates: list[float] = []
        self._applied_factor = 1.0
        self._step, self._length = 0, 0

    def seek(self, step: int, length: int) -> None:
        """Sets the learning rates for `step` of `length`. Past the end they stay those of the last step."""
        if (step, length) == (self._step, self._length):
            return
        self._step, self._length = step, length
        step = min(step, length - 1)
        factor = float(self._factor(step, length))
        if step < self._warmup_iters:
            factor *= self._warmup_factor + (1 - self._warmup_factor) * step / self._warmup_iters
        for number, group in enumerate(self.optimizer.param_groups):
            if number == len(self._base_rates):
                self._base_rates.append(group["lr"])
            elif self._applied_factor and group["lr"] != self._base_rates[number] * self._applied_factor:
                self._base_rates[number] = group["lr"] / self._applied_factor
            group["lr"] = self._base_rates[number] * factor
        self._applied_factor = factor

    def step(self) -> None:
        if not self._length:
            raise RuntimeError("The schedule does not know the run's length. Give make_lr_scheduler iters_per_epoch.")
        self.seek(self._step + 1, self._length)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "length": self._length, "factor": self._applied_factor, "bases": self._base_rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._length = state["step"], state["length"]
        self._applied_factor, self._base_rates = state["factor"], list(state["bases"])
