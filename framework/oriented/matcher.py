"""FCOS's matcher, in each oriented box's own axes."""

import math

import torch
from torch import Tensor

from framework.detection import BACKGROUND, MATCHERS, check_size, match_every_object

from .boxes import offsets_in


@MATCHERS.register("oriented_center", check_arg=check_size)
def match_by_center(boxes: Tensor, objects: Tensor, level_sizes: list[int], center_radius: float = 1.5) -> Tensor:
    """Matches a position to the smallest oriented box that it is in, near the centre of, and on the level for.

    A box that is left with no position, being tiny or thin, gets the best that can be spared.
    """
    strides = (boxes[..., 2] - boxes[..., 0])[:, None]
    lowest, highest = 4 * strides, 8 * strides
    lowest[..., : level_sizes[0]] = 0
    highest[..., -level_sizes[-1] :] = math.inf
    positions, objects = (boxes[:, None, :, :2] + boxes[:, None, :, 2:]) / 2, objects[:, :, None]
    along, across = (each.abs_() for each in offsets_in(objects, positions))
    width, height = objects[..., 2] / 2, objects[..., 3] / 2
    reach = torch.maximum(along + width, across + height)
    is_near = (along < width) & (across < height) & (along.maximum(across) < center_radius * strides)
    smallest, chosen = (width * height).where(is_near & (reach > lowest) & (reach < highest), math.inf).min(1)
    matches = chosen.masked_fill(smallest == math.inf, BACKGROUND)
    return match_every_object(matches, (along, across), objects[:, :, 0, 2:4], (lowest, highest))
