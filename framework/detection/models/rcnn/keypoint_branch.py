"""Keypoint R-CNN's branch."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

from framework import UserError

from ...keys import ROI_BRANCHES
from ..detector import in_fp32
from ..parts.ground_truth import Objects
from .branches import RoiBranch
from .regions import Regions


@ROI_BRANCHES.register("keypoint")
class KeypointBranch(RoiBranch):
    """Predicts a heat map for each keypoint by MODEL.ROI_KEYPOINT_HEAD. MODEL.KEYPOINT_ON adds this branch."""

    def __init__(
        self, make_keypoint_head: Callable[..., nn.Module] | None = None, keypoint_pooled_size: int = 14
    ) -> None:
        super().__init__()
        if make_keypoint_head is None:
            raise UserError("MODEL.ROI_BRANCHES has a keypoint branch, which needs MODEL.KEYPOINT_ON true.")
        self.pooled_size = keypoint_pooled_size
        self.head = in_fp32(make_keypoint_head(pooled_size=keypoint_pooled_size))

    def trains_on(self, regions: Regions) -> Tensor:
        return regions.is_foreground & _are_inside(regions.matched("keypoints"), regions.boxes).any(1)

    def losses(self, features: Tensor, regions: Regions) -> Objects:
        """Returns the cross-entropy of each heat map's right cell, averaged over the labelled points in regions."""
        points, (low, high) = regions.matched("keypoints"), regions.boxes[:, None].chunk(2, -1)
        counts = _are_inside(points, regions.boxes) & regions.is_real[:, None]
        logits = self.head(features)
        side = logits.shape[-1]
        x, y = ((points[..., :2] - low) * (side / (high - low))).floor().long().clamp(0, side - 1).unbind(-1)
        cells = (y * side + x).masked_fill(~counts, -1).flatten()
        total = functional.cross_entropy(logits.flatten(2).flatten(0, 1), cells, ignore_index=-1, reduction="sum")
        return {"loss_keypoint": total / counts.sum().clamp(min=1)}

    def predict(self, features: Tensor, detections: Objects) -> Objects:
        points, scores = heatmaps_to_keypoints(self.head(features).contiguous(), detections["boxes"])
        return {"keypoints": points, "keypoints_scores": scores}


def _are_inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Tells which of (R, K, 3) points are labelled, and in their own of (R, 4) boxes."""
    places = points[..., :2]
    return ((places >= boxes[:, None, :2]) & (places <= boxes[:, None, 2:])).all(-1) & (points[..., 2] > 0)
