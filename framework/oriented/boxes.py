"""Converts oriented boxes between their two forms, on any device and in a traced graph.

`boxes` are (..., 5): the centre's x and y, the width, the height, and the angle by which the box is turned from
upright, in radians and clockwise on the screen. `corners` are (..., 4, 2): four points in order round the box.
"""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """Returns the corners clockwise on the screen, from the one that is top left before the box is turned."""
    centres, cos, sin = boxes[..., :2], boxes[..., 4].cos(), boxes[..., 4].sin()
    along, across = (
        torch.stack([cos, sin], -1) * boxes[..., 2:3] / 2,
        torch.stack([-sin, cos], -1) * boxes[..., 3:4] / 2,
    )
    offsets = -along - across, along - across, along + across, across - along
    return torch.stack([centres + each for each in offsets], -2)


def from_corners(corners: Tensor) -> Tensor:
    """Returns the boxes of rectangles. The width is the side from the first corner to the second."""
    along, across = corners[..., 1, :] - corners[..., 0, :], corners[..., 3, :] - corners[..., 0, :]
    rest = along.norm(dim=-1), across.norm(dim=-1), torch.atan2(along[..., 1], along[..., 0])
    return torch.cat([corners.mean(-2), torch.stack(rest, -1)], -1)


def upright_boxes(corners: Tensor) -> Tensor:
    """Returns (..., 4): the x1, y1, x2, y2 of the upright box round each."""
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1)


def offsets_in(boxes: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how far (..., 2) points lie from their boxes' centres: along the width, and along the height."""
    x, y = points[..., 0] - boxes[..., 0], points[..., 1] - boxes[..., 1]
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    return x * cos + y * sin, y * cos - x * sin
