"""Keypoint R-CNN's loss."""

from torch import Tensor, nn
from torch.nn import functional

from framework.detection.models.parts.ground_truth import GroundTruth
from framework.detection.models.rcnn.regions import Regions


def keypoint_loss(branch: nn.Module, maps: list[Tensor], regions: Regions, truth: GroundTruth) -> Tensor:
    """Returns the cross-entropy of each heat map's right cell, averaged over the labelled points in their region."""
    points = truth.padded("keypoints")
    regions = regions.select((regions.matches >= 0) & _are_inside(regions.pick(points), regions.boxes).any(1))
    own, (low, high) = regions.pick(points), regions.boxes[:, None].chunk(2, -1)
    counts = _are_inside(own, regions.boxes)

    logits = branch(maps, regions.boxes, regions.images)
    side = logits.shape[-1]
    x, y = ((own[..., :2] - low) * (side / (high - low))).floor().long().clamp(0, side - 1).unbind(-1)
    cells = (y * side + x).masked_fill(~counts, -1)
    total = functional.cross_entropy(logits.flatten(2).flatten(0, 1), cells.flatten(), ignore_index=-1, reduction="sum")
    return total / counts.sum().clamp(min=1)


def _are_inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Tells which of (R, K, 3) points are labelled, and in their own of (R, 4) boxes."""
    places = points[..., :2]
    return ((places >= boxes[:, None, :2]) & (places <= boxes[:, None, 2:])).all(-1) & (points[..., 2] > 0)
