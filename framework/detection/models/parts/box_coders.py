"""The built-in box coders, which turn boxes into what a head predicts for them, and back.

`encode(boxes, references)` and `decode(deltas, references)` take (..., 4) tensors, where a reference is an anchor or a
proposal. A coder whose deltas are not four numbers says how many by `num_deltas`.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from ...keys import BOX_CODERS
from .sizes import check_size

_MAX_LOG_SCALE = math.log(1000 / 16)  # keeps an untrained head's boxes finite


class BoxCoder(Protocol):
    def encode(self, boxes: Tensor, references: Tensor) -> Tensor: ...

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor: ...


def num_deltas(coder: BoxCoder) -> int:
    """Returns how many numbers a head predicts for one box."""
    return getattr(coder, "num_deltas", 4)


@BOX_CODERS.register("deltas", check_arg=check_size)
class DeltaCoder:
    """R-CNN's coding: the centre's shift over the reference's size, and the log of the scale, times `weights`."""

    def __init__(self, weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)) -> None:
        self.weights = weights

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        (centres, sides), (origins, units) = _centres_and_sides(boxes), _centres_and_sides(references)
        deltas = torch.cat([(centres - origins) / units, (sides / units).log()], -1)
        return torch.stack([deltas[..., place] * weight for place, weight in enumerate(self.weights)], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        deltas = torch.stack([deltas[..., place] / weight for place, weight in enumerate(self.weights)], -1)
        origins, units = _centres_and_sides(references)
        centres, halves = deltas[..., :2] * units + origins, deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() * units / 2
        return torch.cat([centres - halves, centres + halves], -1)


@BOX_CODERS.register("distances")
class DistanceCoder:
    """FCOS's coding: the distances from the reference's centre to the four sides, in units of the reference's size."""

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        origins, units = _centres_and_sides(references)
        return torch.cat([(origins - boxes[..., :2]) / units, (boxes[..., 2:] - origins) / units], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        origins, units = _centres_and_sides(references)
        return torch.cat([origins - deltas[..., :2] * units, origins + deltas[..., 2:] * units], -1)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides
