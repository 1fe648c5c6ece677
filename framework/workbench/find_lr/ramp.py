"""The schedule of the learning-rate range test."""

from dataclasses import dataclass

_SMOOTHED_SHARE = 0.05  # of the ramp's steps


@dataclass(frozen=True)
class Ramp:
    """Raises the learning rate from `low` to `high` in `steps` steps, by the same factor at each."""

    low: float = 1e-7
    high: float = 10.0
    steps: int = 200

    def learning_rate(self, step: int) -> float:
        """Returns that of a step, counted from 0."""
        return self.low * (self.high / self.low) ** (step / (self.steps - 1))

    @property
    def window(self) -> int:
        """Returns the number of steps over which the losses are smoothed, which is odd."""
        return max(3, round(_SMOOTHED_SHARE * self.steps) | 1)
