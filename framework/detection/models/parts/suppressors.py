"""The built-in choices for MODEL.NMS, which removes an image's duplicate detections.

One gets (D, 4) `boxes`, (D,) `scores` and (D,) `labels`. It returns the indices that it keeps, the best first, and
their scores.
"""

from typing import Literal

import torch
from torch import Tensor
from torchvision import ops

from framework import UserError

from ...keys import SUPPRESSORS
from ...ops.boxes import grouped_nms
from ...ops.soft_nms import soft_nms
from .sizes import check_size


@SUPPRESSORS.register("nms", check_arg=check_size)
class Nms:
    """Drops each box that overlaps a better one of its class by over `iou_threshold`, or with `across_classes` any."""

    def __init__(self, iou_threshold: float, across_classes: bool = False) -> None:
        self.iou_threshold, self.across_classes = iou_threshold, across_classes

    def __call__(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self.across_classes:
            kept = ops.nms(boxes, scores, self.iou_threshold)
        else:
            kept = grouped_nms(boxes, scores, labels, self.iou_threshold)
        return kept, scores[kept]


@SUPPRESSORS.register("soft_nms", check_arg=check_size)
class SoftNms:
    """Soft-NMS (Bodla et al., 2017): lowers the score of each box that overlaps a better one, and does not drop it.

    `linear` multiplies it by 1 - IoU where that IoU is over `iou_threshold`, and `gaussian` always by
    exp(-IoU² / `sigma`). A box goes once its score is down to `score_threshold`.
    """

    def __init__(
        self,
        iou_threshold: float,
        score_threshold: float,
        method: Literal["linear", "gaussian"] = "linear",
        sigma: float = 0.5,
        across_classes: bool = False,
    ) -> None:
        self.iou_threshold, self.score_threshold, self.across_classes = iou_threshold, score_threshold, across_classes
        self.sigma = sigma if method == "gaussian" else None

    def __call__(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if torch.jit.is_tracing():
            raise UserError("ONNX has no soft-NMS. To export with plain NMS, add MODEL.NMS nms to the command.")
        groups = torch.zeros_like(labels) if self.across_classes else labels
        return soft_nms(boxes, scores, groups, self.iou_threshold, self.sigma, self.score_threshold)
