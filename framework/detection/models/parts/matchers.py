"""The built-in matchers, which give each anchor or proposal an object to predict.

A matcher gets (N, A, 4) `boxes`, (N, G, 4) `objects` that are padded with zeros, and the number of the boxes on each
level. It returns (N, A): the index of an object, -1 for the background, or -2 for a box that no loss counts.
It may also ask for a `MatchContext`, and return an `Assignment`.
"""

import inspect
import math

import torch
from torch import Tensor, nn

from ...keys import MATCHERS
from ...ops.boxes import box_area, pairwise_iou
from .ground_truth import BACKGROUND, IGNORED, Matcher
from .sizes import check_size

_CHOICES = 9  # the boxes that an unmatched object may take, so also the most objects that can share one spot
_AS_GOOD = 0.1  # of an object's length: FCOS's positions along a thin object look alike


@MATCHERS.register("iou", check_arg=check_size)
def match_by_iou(
    boxes: Tensor,
    objects: Tensor,
    level_sizes: list[int],
    foreground_iou: float = 0.5,
    background_iou: float = 0.5,
    keeps_best: bool = False,
    every_object: bool = False,
) -> Tensor:
    """Matches a box to the object that it overlaps most, from `foreground_iou` up. Below `background_iou`, to none.

    With `keeps_best`, the boxes that overlap an object most are foreground however little that is. They may
    still go to a neighbour. With `every_object`, an object that is left with no box takes the best that can be spared.
    """
    overlaps = pairwise_iou(objects, boxes)
    best, nearest = overlaps.max(1)
    is_foreground = best >= foreground_iou
    if keeps_best:
        highest = overlaps.amax(2, keepdim=True)
        is_foreground |= (overlaps == highest.masked_fill(highest == 0, -1)).any(1)
    matches = nearest.where(
        is_foreground, torch.full_like(nearest, IGNORED).masked_fill(best < background_iou, BACKGROUND)
    )
    if not every_object:
        return matches
    # All the boxes that contain a small object overlap it equally. The nearest of them comes first.
    distances = _offsets(boxes, objects, 0).add_(_offsets(boxes, objects, 1))
    costs = distances.mul_(1e-3).add_(1).div_(overlaps)
    return _match_the_rest(matches, costs.masked_fill_(overlaps == 0, math.inf))


@MATCHERS.register("center", check_arg=check_size)
def match_by_center(
    boxes: Tensor, objects: Tensor, level_sizes: list[int], center_radius: float = 1.5, every_object: bool = False
) -> Tensor:
    """Matches a position to the smallest object that it is in, near the centre of, and on the level for, as FCOS does.

    An anchor's width counts as its stride. An object's level is the one on which its farthest side is four to eight
    strides away. A tiny or thin object may lie between that level's positions, and a smaller object may take them all.
    With `every_object`, such an object gets the best position that can be spared, on its level or a finer one.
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
    matches = chosen.masked_fill(smallest == math.inf, BACKGROUND)
    if not every_object:
        return matches
    offsets = _offsets(boxes, objects, 0), _offsets(boxes, objects, 1)
    return match_every_object(matches, offsets, objects[..., 2:] - objects[..., :2], (lowest, highest))


def every_object_setting(matcher: Matcher) -> bool | None:
    """Returns the `every_object` that a matcher function was built with, or None if it has no such argument."""
    call = matcher.forward if isinstance(matcher, nn.Module) else matcher
    parameter = inspect.signature(call).parameters.get("every_object")
    return None if parameter is None else parameter.default is True


def match_every_object(
    matches: Tensor, offsets: tuple[Tensor, Tensor], sides: Tensor, ranges: tuple[Tensor, Tensor]
) -> Tensor:
    """Returns FCOS's (N, A) `matches`, in which each object that had no position has the best that can be spared.

    A position costs the pixels by which it lies outside the object, the levels by which it is too fine, and its
    distance from the centre as a share of the object's sides. A level that is too coarse is ruled out.

    Args:
        offsets: the (N, G, A) distances of the positions from the objects' centres, along each of their two `sides`.
        sides: (N, G, 2), the objects' widths and heights.
        ranges: the (N, 1, A) least and most distance to an object's farthest side that each position is for.
    """
    sides, (lowest, highest) = sides[..., None], ranges
    reach = sides.amax(2) / 2
    costs = (reach / highest).clamp_(min=1).log2_()
    for offset, side in zip(offsets, sides.unbind(2), strict=True):
        costs += (offset - side / 2).clamp_(min=0) + (offset / side).clamp_(max=0.5)
    return _match_the_rest(matches, costs.masked_fill_((reach <= lowest) | (sides.amin(2) <= 0), math.inf), _AS_GOOD)


def _offsets(boxes: Tensor, objects: Tensor, axis: int) -> Tensor:
    """Returns the (N, G, A) distances between the objects' centres and the boxes', along one axis."""
    centres = (objects[..., axis, None] + objects[..., axis + 2, None]) / 2
    return (centres - (boxes[:, None, :, axis] + boxes[:, None, :, axis + 2]) / 2).abs_()


def _match_the_rest(matches: Tensor, costs: Tensor, tolerance: float = 0.0) -> Tensor:
    """Returns (N, A) `matches` in which each object that had no box has the cheapest that it could get.

    `costs` is (N, G, A), and infinite for a pair that is ruled out. An object may take any box but the cheapest of
    another's. It also gets the background boxes that cost less than `tolerance` more than the one it took.
    No shape depends on a value, and nothing waits for the device.
    """
    count, owners = costs.shape[1], matches.clamp(min=0)
    paid = costs.gather(1, owners[:, None])[:, 0].clamp(max=1e30).masked_fill(matches < 0, math.inf)
    least = torch.full_like(costs[..., 0], math.inf).scatter_reduce(1, owners, paid, "amin")
    is_kept = (matches >= 0) & (paid == least.gather(1, owners))
    prices, choices = costs.topk(min(_CHOICES, costs.shape[2]), largest=False)

    # In turn n, each waiting object asks for its nth choice with the ticket n × G + its index. The lowest ticket wins.
    unclaimed, rows = (_CHOICES + 1) * count, torch.arange(count, device=matches.device)
    claims = torch.full_like(matches, unclaimed).masked_fill(is_kept, -1)
    is_waiting, taken = least == math.inf, torch.full_like(least, -math.inf)
    for turn, (price, choice) in enumerate(zip(prices.unbind(2), choices.unbind(2), strict=True)):
        tickets = (turn * count + rows).where(is_waiting & (price < math.inf), unclaimed + 1)
        has_won = claims.scatter_reduce_(1, choice, tickets, "amin").gather(1, choice) == tickets
        is_waiting, taken = is_waiting & ~has_won, price.where(has_won, taken)
    if tolerance:
        is_spare = matches.gather(1, choices.flatten(1)).view_as(choices) < 0
        tickets = (_CHOICES * count + rows[:, None]).where(
            is_spare & (prices < taken[..., None] + tolerance), unclaimed
        )
        claims.scatter_reduce_(1, choices.flatten(1), tickets.flatten(1), "amin")
    return (claims % count).where((claims >= 0) & (claims < unclaimed), matches)
