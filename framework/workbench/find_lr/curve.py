"""The losses of a ramp of learning rates, and the learning rate that they suggest."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from framework.workbench.find_lr.ramp import Ramp

_MARGIN = 10  # the loss is lowest at about the highest learning rate that is still stable


@dataclass(frozen=True)
class Curve:
    """Holds each step's learning rate and its finite loss."""

    ramp: Ramp
    learning_rates: list[float]
    losses: list[float]

    @cached_property
    def smoothed(self) -> NDArray[np.float64]:
        """Returns the means of the steps around each. Unlike a running average, they do not lag."""
        half = self.ramp.window // 2
        return np.array([np.mean(self.losses[max(0, at - half) : at + half + 1]) for at in range(len(self.losses))])

    @property
    def lowest(self) -> float:
        """Returns the learning rate at which the smoothed loss is lowest."""
        return self.learning_rates[int(self.smoothed.argmin())]

    @property
    def has_fallen(self) -> bool:
        """Tells whether the loss has fallen from its start by more than the batches' own noise would make it."""
        window = self.ramp.window
        if len(self.losses) < 2 * window:
            return False
        place = int(self.smoothed.argmin())
        if place < window:
            return False
        noise = np.diff(self.losses[: place + 1]).std() / math.sqrt(2 * window)  # of a smoothed value
        return bool(np.mean(self.losses[: min(place, 3 * window)]) - self.smoothed[place] > 5 * noise)

    @property
    def is_still_falling(self) -> bool:
        return int(self.smoothed.argmin()) >= self.ramp.steps - self.ramp.window

    @property
    def suggestion(self) -> float | None:
        """Returns a tenth of the learning rate of the lowest loss, to two digits, or None if the loss never fell."""
        return float(f"{self.lowest / _MARGIN:.2g}") if self.has_fallen else None


def has_diverged(losses: list[float], window: int) -> bool:
    """Tells whether the latest losses are far above the first, so that there is no more to learn from the ramp."""
    first = np.array(losses[: 2 * window])
    return len(losses) > 2 * window and bool(np.median(losses[-window:]) > first.max() + np.abs(first).mean())
