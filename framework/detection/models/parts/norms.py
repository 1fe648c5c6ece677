"""The normalisation layers that necks and heads offer."""

import math
from collections.abc import Callable
from typing import Literal

from torch import nn

Norm = Literal["none", "batch", "group"]


def _group_norm(channels: int) -> nn.Module:
    # A pyramid's top level may be one pixel, and a group of one value has no variance.
    return nn.GroupNorm(math.gcd(32, channels // 2 if channels % 2 == 0 else 1), channels)


NORM_LAYERS: dict[Norm, Callable[[int], nn.Module] | None] = {
    "none": None,
    "batch": nn.BatchNorm2d,
    "group": _group_norm,
}
