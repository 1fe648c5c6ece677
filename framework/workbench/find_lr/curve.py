"""The losses of a ramp of learning rates, and the learning rate that they suggest."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from framework.workbench.find_lr.ramp import Ramp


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
        """Returns the learning rate of the lowest smoothed loss, which is about the highest that is stable."""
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
        """Returns a tenth of `lowest`, to two digits, or None if the loss never fell.

        In a narrow valley the model would hardly learn at that. It then is where the loss has fallen halfway, and
        at most half of `lowest`.
        """
        if not self.has_fallen:
            return None
        falling = self.smoothed[: self.smoothed.argmin() + 1]
        halfway = np.flatnonzero(falling >= (falling[: self.ramp.window].mean() + falling[-1]) / 2)[-1]
        return float(f"{min(max(self.learning_rates[halfway], self.lowest / 10), self.lowest / 2):.2g}")


def has_diverged(losses: list[float], window: int) -> bool:
    """Tells whether the latest losses are far above the first, so that there is no more to learn from the ramp."""
    first = np.array(losses[: 2 * window])
    return len(losses) > 2 * window and bool(np.median(losses[-window:]) > first.max() + np.abs(first).mean())
