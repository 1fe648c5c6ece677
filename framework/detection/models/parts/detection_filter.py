"""Turns an image's scored boxes into its detections."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...ops.boxes import box_area
from .ground_truth import Objects
from .suppressors import Nms


class DetectionFilter(nn.Module):
    """Holds a detector's thresholds, and suppresses duplicates. `predict` and `export` find it among its layers.

    Args:
        make_nms: the constructor of MODEL.NMS. Without it, there is plain NMS within each class.

    Attributes:
        score_thresh: the score above which a box is a candidate. `export` moves it.
        limit: the most detections for an image.
        unlimited_from: the score from which a detection is kept beyond any limit, or None. `predict` sets it.
    """

    def __init__(
        self,
        score_threshold: float,
        nms_threshold: float,
        detections_per_image: int,
        make_nms: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.score_thresh, self.limit = score_threshold, detections_per_image
        self.unlimited_from: float | None = None
        self.nms = (
            make_nms(iou_threshold=nms_threshold, score_threshold=score_threshold) if make_nms else Nms(nms_threshold)
        )

    def above_threshold(self, scores: Tensor) -> Tensor:
        """Returns the indices of those of the flat `scores` that are high enough."""
        return (scores > self.score_thresh).nonzero()[:, 0]

    def raise_limit(self, limit: Any, scores: Tensor) -> Any:
        """Returns `limit`, or the number of the `scores` that reach `unlimited_from` if that is more."""
        return limit if self.unlimited_from is None else max(limit, int((scores >= self.unlimited_from).sum()))

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Objects:
        """Returns the `boxes`, `scores` and `labels` that remain of one image's candidates, the best first."""
        kept, scores = self.nms(boxes, scores, labels)
        count = self.raise_limit(self.limit, scores)
        return {"boxes": boxes[kept[:count]], "scores": scores[:count], "labels": labels[kept[:count]]}


def without_empty(detections: Objects) -> Objects:
    """Returns the detections whose boxes, once cut to the image, have an area."""
    kept = (box_area(detections["boxes"]) > 0).nonzero()[:, 0]
    return {name: values[kept] for name, values in detections.items()}
