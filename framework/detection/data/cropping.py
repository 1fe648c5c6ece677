"""Shrinks the box of an object that a crop has cut to what is left of its mask."""

from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from .outlines import Outlines


def shrink_cut_boxes(before: Any, target: Any, window: tuple[int, int, int, int], cut: list[int] | None = None) -> Any:
    """Returns `target`, which is `before` cropped to `window`: a top, a left, a height and a width.

    A caller that knows which objects are cut gives their rows as `cut`, which saves rasterising the others.
    """
    if not (isinstance(target, dict) and {"boxes", "masks"} <= target.keys()):
        return target
    masks, (top, left, height, width) = before["masks"], window
    if cut is None:
        low, high = mask_boxes(masks).view(-1, 2, 2).unbind(1)
        is_outside = (low < torch.tensor([left, top])) | (high > torch.tensor([left + width, top + height]))
        cut = (is_outside.any(1) & high.any(1)).nonzero()[:, 0].tolist()
    if cut := [row for row in cut if (masks.segmentations[row] if isinstance(masks, Outlines) else masks[row].any())]:
        left_over = target["masks"].select(cut) if isinstance(masks, Outlines) else target["masks"][cut]
        target["boxes"].as_subclass(Tensor)[cut] = mask_boxes(left_over)
    return target


def mask_boxes(masks: Tensor | Outlines) -> Tensor:
    """Returns (N, 4): the corners of each mask's pixels, or zeros where it has none."""
    if isinstance(masks, Outlines):
        return masks.boxes()
    masks, boxes = masks.as_subclass(Tensor), torch.zeros(len(masks), 4)
    has_pixels = masks.count_nonzero((1, 2)) > 0
    boxes[has_pixels] = ops.masks_to_boxes(masks[has_pixels]) + torch.tensor([0, 0, 1, 1])
    return boxes
