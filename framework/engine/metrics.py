"""The queue in which losses and scalars wait on the device, so that no step has to wait for their values."""

import bisect
import math
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from framework.distributed import comm


@dataclass
class StepLosses:
    """One step's named losses over the global batch. `was_skipped`: fp16 overflowed, so no weight changed."""

    step: int
    was_skipped: bool = False
    values: dict[str, float] = field(default_factory=dict)


class MetricQueue:
    """Collects the losses and scalars between two lines of metrics.

    Attributes:
        new_scalars: the scalars that do not have their step yet.
        logged_until: the step of the last line.
    """

    def __init__(self) -> None:
        self.new_scalars: dict[str, SupportsFloat] = {}
        self.logged_until = 0
        self._scalars: dict[str, tuple[int, SupportsFloat]] = {}
        self._on_device: list[tuple[int, float, dict[str, Tensor], Tensor | None]] = []
        self._read: list[StepLosses] = []

    def add_losses(self, step: int, share: float, losses: dict[str, Tensor], skipped: Tensor | None) -> None:
        """Queues this process's losses. `share` is its part of the global batch, and `skipped` the fp16 flag."""
        self._on_device.append((step, share, losses, skipped))

    def assign_step(self, step: int) -> None:
        """Files the new scalars under `step`. Each replaces any earlier value of its name."""
        for name, value in self.new_scalars.items():
            self._scalars[name] = step, value
        self.new_scalars.clear()

    def read_losses(self, after: int = -1) -> list[StepLosses]:
        """Returns the losses of the queued steps that come after the step `after`. It is collective."""
        if self._on_device:
            self._gather({})
        return self._read[bisect.bisect_right(self._read, after, key=lambda each: each.step) :]

    def make_lines(self, step: int) -> dict[int, dict[str, float]]:
        """Returns the lines by their steps: the mean losses at `step`, and each of rank 0's scalars at its own."""
        scalars = self._gather(self._scalar_values() if comm.rank() == 0 else {})
        steps = self._losses_to_average()
        names = dict.fromkeys(name for losses in steps for name in losses)
        means = {name: sum(losses.get(name, 0.0) for losses in steps) / len(steps) for name in names}
        lines = {step: {"total_loss": sum(means.values()) if means else math.nan, **means}}
        for name, (own_step, value) in scalars.items():
            lines.setdefault(own_step, {})[name] = value
        return dict(sorted(lines.items()))

    def clear(self, step: int) -> None:
        """Empties the queue, which is now logged up to `step`. A scalar that came too late goes to the next step."""
        self._scalars, self._on_device, self._read, self.logged_until = {}, [], [], step
        self.assign_step(step + 1)

    def state_dict(self) -> dict[str, Any]:
        """Returns what is not yet logged. It is collective."""
        self.read_losses()
        return {"losses": self._losses_to_average(), "scalars": self._scalar_values(), "until": self.logged_until}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scalars, self.logged_until = state["scalars"], state["until"]
        self._read = [StepLosses(self.logged_until, values=values) for values in state["losses"]]

    def _scalar_values(self) -> dict[str, tuple[int, float]]:
        return {name: (step, float(value)) for name, (step, value) in self._scalars.items()}

    def _losses_to_average(self) -> list[dict[str, float]]:
        # A loss that overflowed in a skipped step would hide the others in the mean.
        return [each.values for each in self._read if not each.was_skipped or math.isfinite(sum(each.values.values()))]

    def _gather(self, scalars: dict[str, tuple[int, float]]) -> dict[str, tuple[int, float]]:
        """Sums the waiting losses over the processes, and returns rank 0's `scalars`, in one collective."""
        waiting, self._on_device = self._on_device, []
        flags = {step: skipped for step, _, _, skipped in waiting if skipped is not None}
        values = iter(_to_floats([*flags.values(), *(loss for _, _, losses, _ in waiting for loss in losses.values())]))
        steps = {step: StepLosses(step, step in flags and next(values) > 0) for step, *_ in waiting}
        shares = [(step, name, share * next(values)) for step, share, losses, _ in waiting for name in losses]
        by_rank = comm.all_gather_object((shares, scalars))
        for shares, _ in by_rank:
            for step, name, share in shares:
                losses = steps[step].values
                losses[name] = losses.get(name, 0.0) + share
        self._read += steps.values()
        return by_rank[0][1]


def _to_floats(tensors: list[Tensor]) -> list[float]:
    """Reads one-element tensors with a single wait for the device."""
    if not tensors or tensors[0].is_cpu:
        return [each.item() for each in tensors]
    return torch.stack([each.float().reshape(()).to(tensors[0].device) for each in tensors]).tolist()
