"""The code in which a head predicts an oriented box, and its loss. Neither jumps at any angle.

An angle as a number has to wrap round somewhere, and a box has four (width, height, angle) that all describe it. Here
each rectangle has one code, which changes smoothly with it. As in phase-shifting coding (Yu and Da, 2023), the angle
appears at twice and at four times its frequency:

    0, 1   the centre's offset from the anchor's, in strides
    2      the log of √(width × height), in strides
    3, 4   the elongation: log(width / height) × (cos 2θ, sin 2θ), which is 0 for a square
    5, 6   the phase: (cos 4θ, sin 4θ), which a square has too
"""

import math
from typing import Any

import torch
from torch import Tensor

from framework.detection import BOX_CODERS, BOX_LOSSES, check_size

from .boxes import offsets_in

_SHORTEST_SIDE = 0.1  # in pixels
_MAX_LOG_SIDE = math.log(1000)  # in strides. It keeps an untrained head's boxes finite


@BOX_CODERS.register("phases")
class PhaseCoder:
    """Codes an oriented box by its centre, its size, its elongation, and four times its angle as a direction."""

    num_deltas = 7

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        origins, strides = _centres_and_strides(references)
        logs, angles = (boxes[..., 2:4].clamp(min=_SHORTEST_SIDE) / strides).log(), boxes[..., 4:]
        elongations = (logs[..., :1] - logs[..., 1:]) * _direction(2 * angles)
        offsets = (boxes[..., :2] - origins) / strides
        return torch.cat([offsets, logs.mean(-1, keepdim=True), elongations, _direction(4 * angles)], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Returns boxes with angles from -45° to 45°."""
        origins, strides = _centres_and_strides(references)
        size, x, y = deltas[..., 2:3], deltas[..., 3:4], deltas[..., 4:5]
        # The elongation, squared as a complex number, is a second reading of the phase. A long box's is the surer.
        angles = torch.atan2(deltas[..., 6:7] + 2 * x * y, deltas[..., 5:6] + x * x - y * y + 1e-12) / 4
        stretch = (deltas[..., 3:5] * _direction(2 * angles)).sum(-1, keepdim=True) / 2
        sides = torch.cat([size + stretch, size - stretch], -1).clamp(max=_MAX_LOG_SIDE).exp()
        return torch.cat([origins + deltas[..., :2] * strides, sides * strides, angles], -1)


@BOX_LOSSES.register("phase_distance", check_arg=check_size)
def phase_distance(predicted: Any, target: Any, weight: float = 1.0, phase_weight: float = 0.3) -> Tensor:
    """The distance between two of the coder `phases`'s codes, with its parts weighed as they lower the IoU.

    Losses that take a box for a Gaussian have no jump either, but see no angle in a square. `phase_weight` is for that.
    """
    errors, sides = predicted.deltas - target.deltas, target.boxes[:, 2:4].clamp(min=1)
    shifts = torch.stack(offsets_in(target.boxes, predicted.boxes[:, :2]), 1) / sides
    # Near 0, this is about 1 - IoU. The log keeps a tiny box's large errors from drowning the others'.
    misfit = (2 * shifts.norm(dim=1) + 2 * errors[:, 2].abs() + errors[:, 3:5].norm(dim=1)).log1p()
    return weight * misfit + phase_weight * errors[:, 5:].norm(dim=1)


def _centres_and_strides(anchors: Tensor) -> tuple[Tensor, Tensor]:
    return (anchors[..., :2] + anchors[..., 2:]) / 2, anchors[..., 2:3] - anchors[..., :1]


def _direction(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], -1)
