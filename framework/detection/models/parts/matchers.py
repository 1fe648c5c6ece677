"""The built-in matchers, which give each anchor or proposal an object to predict.

A matcher gets (N, A, 4) `boxes`, (N, G, 4) `objects` that are padded with zeros, and the number of the boxes on each
level. It returns (N, A): the index of an object, -1 for the background, or -2 for a box that no loss counts.
It may also ask for a `MatchContext`, and return an `Assignment`.
"""

import math

import torch
from torch import Tensor

from ...keys import MATCHERS
from ...ops.boxes import box_area, pairwise_iou
from .ground_truth import BACKGROUND, IGNORED
from .sizes import check_size


@MATCHERS.register("iou", check_arg=check_size)
def match_by_iou(
    boxes: Tensor,
    objects: Tensor,
    level_sizes: list[int],
    foreground_iou: float = 0.5,
    background_iou: float = 0.5,
    keeps_best: bool = False,
) -> Tensor:
    """Matches a box to the object that it overlaps most, from `foreground_iou` up. Below `background_iou`, to none.

    With `keeps_best`, the boxes that overlap an object most are foreground however little that is.
    """
    overlaps = pairwise_iou(objects, boxes)
    best, nearest = overlaps.max(1)
    is_foreground = best >= foreground_iou
    if keeps_best:
        highest = overlaps.amax(2, keepdim=True)
        is_foreground |= (overlaps == highest.masked_fill(highest == 0, -1)).any(1)
    return nearest.where(
        is_foreground, torch.full_like(nearest, IGNORED).masked_fill(best < background_iou, BACKGROUND)
    )


@MATCHERS.register("center", check_arg=check_size)
def match_by_center(boxes: Tensor, objects: Tensor, level_sizes: list[int], center_radius: float = 1.5) -> Tensor:
    """Matches a position to the smallest object that it is in, near the centre of, and on the level for, as FCOS does.

    An anchor's width counts as its stride. An object's level is the one on which its farthest side is four to eight
    strides away.
    """
    strides = (boxes[..., 2] - boxes[..., 0])[:, None]
    lowest, highest = 4 * strides, 8 * strides
    lowest[..., : level_sizes[0]] = 0
    highest[..., -level_sizes[-1] :] = math.inf
    is_near, farthest = [], []
    for axis in (0, 1):
        position = (boxes[:, None, :, axis] + boxes[:, None, :, axis + 2]) / 2
        low, high = objects[..., axis, None], objects[..., axis + 2, None]
        is_inside = (position > low) & (position < high)
        is_near.append(is_inside & ((position - (low + high) / 2).abs() < center_radius * strides))
        farthest.append((position - low).maximum(high - position))
    reach = farthest[0].maximum(farthest[1])
    fits = is_near[0] & is_near[1] & (reach > lowest) & (reach < highest)
    smallest, chosen = box_area(objects)[..., None].where(fits, math.inf).min(1)
    return chosen.masked_fill(smallest == math.inf, BACKGROUND)
