"""The built-in schedules. Each returns the learning rate's factor at `step`, from 0, of a run of `length` steps."""

import math

from framework.errors import UserError
from framework.registry import LR_SCHEDULERS


@LR_SCHEDULERS.register("constant")
def constant(step: int, length: int) -> float:
    """Keeps the learning rate constant."""
    return 1.0


@LR_SCHEDULERS.register("multistep")
def multistep(step: int, length: int, milestones: list[int], gamma: float = 0.1) -> float:
    """Multiplies the learning rate by `gamma` at each milestone, counted in steps."""
    return gamma ** sum(step >= milestone for milestone in milestones)


@LR_SCHEDULERS.register("cosine")
def cosine(step: int, length: int, final_factor: float = 0.0) -> float:
    """Lowers the learning rate along half a cosine, to `final_factor` times its base value."""
    return _anneal(1.0, final_factor, step / length)


@LR_SCHEDULERS.register("one_cycle")
def one_cycle(
    step: int, length: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> float:
    """Raises the learning rate to its base value and lowers it again, as OneCycleLR does, but not the momentum."""
    if not 0 <= pct_start < 1:
        raise UserError(f"one_cycle's pct_start is a fraction of the run, from 0 to under 1, not {pct_start}.")
    start, peak = 1 / div_factor, pct_start * length - 1
    if step < peak:
        return _anneal(start, 1.0, step / peak)
    return _anneal(1.0, start / final_div_factor, (step - peak) / (length - 1 - peak))


def _anneal(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2
