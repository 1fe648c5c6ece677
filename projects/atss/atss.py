"""Adaptive training sample selection (Zhang et al., 2020)."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from framework import MATCHERS


@MATCHERS.register("atss")
def atss(boxes: Tensor, objects: Tensor, level_sizes: list[int], nearest: int = 9, scale: float = 8.0) -> Tensor:
    """Gives each object its own IoU threshold: the mean plus the deviation over each level's nearest anchors.

    Anchors count as `scale` times their size. That is 8 for FCOS, whose anchors are one stride wide.
    """
    centres, halves = (boxes[..., :2] + boxes[..., 2:]) / 2, scale * (boxes[..., 2:] - boxes[..., :2]) / 2
    overlaps = box_iou(objects, torch.cat([centres - halves, centres + halves], -1))  # (N, G, A)
    points, corners = centres[:, None], objects[:, :, None]
    distances = (points - (corners[..., :2] + corners[..., 2:]) / 2).square().sum(-1)

    candidates, first = [], 0
    for level in distances.split(level_sizes, 2):
        candidates.append(first + level.argsort(dim=2, stable=True)[..., :nearest])
        first += level.shape[2]
    chosen = torch.cat(candidates, 2)
    own = overlaps.gather(2, chosen)
    is_high = own >= own.mean(2, keepdim=True) + own.std(2, keepdim=True)

    is_inside = ((points > corners[..., :2]) & (points < corners[..., 2:])).all(-1)
    is_positive = torch.zeros_like(is_inside).scatter(2, chosen, is_high) & is_inside
    best, matches = overlaps.masked_fill(~is_positive, -1).max(1)
    return matches.masked_fill(best < 0, -1)
