"""Applying a schedule to an optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class Scheduler:
    """Sets each group's rate to its first value times `factor(step, length)` times the warm-up's factor.

    It steps as PyTorch's schedulers do, but it can also be put at any step, so it has no state to save.
    """

    def __init__(
        self, optimizer: Optimizer, factor: Callable[[int, int], float], warmup_iters: int, warmup_factor: float
    ) -> None:
        self.optimizer = optimizer
        self._factor = factor
        self._warmup_iters, self._warmup_factor = warmup_iters, warmup_factor
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        self._step, self._length = 0, 0

    def seek(self, step: int, length: int) -> None:
        """Sets the rates for `step`. Past the end of the run they stay those of its last step."""
        self._step, self._length = step, length
        step = min(step, length - 1)
        factor = float(self._factor(step, length))
        if step < self._warmup_iters:
            factor *= self._warmup_factor + (1 - self._warmup_factor) * step / self._warmup_iters
        # A group that a hook has added since starts from the rate that it came with.
        self._base_rates += [group["lr"] for group in self.optimizer.param_groups[len(self._base_rates) :]]
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor

    def step(self) -> None:
        if not self._length:
            raise RuntimeError("The schedule does not know the run's length. Give make_lr_scheduler iters_per_epoch.")
        self.seek(self._step + 1, self._length)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The Runner's `seek` is all that a resume needs."""
