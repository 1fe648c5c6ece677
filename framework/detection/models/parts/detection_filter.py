"""Turns an image's scored boxes into its detections."""

from torch import Tensor, nn

from framework.detection.models.parts.ground_truth import Objects
from framework.detection.ops.boxes import area, grouped_nms


class DetectionFilter(nn.Module):
    """Holds a detector's thresholds, and suppresses duplicates. `export` finds it, and moves its `score_thresh`."""

    def __init__(self, score_threshold: float, nms_threshold: float, detections_per_image: int) -> None:
        super().__init__()
        self.score_thresh, self.nms_threshold, self.limit = score_threshold, nms_threshold, detections_per_image

    def above_threshold(self, scores: Tensor) -> Tensor:
        """Returns the indices of those of the flat `scores` that are high enough."""
        return (scores > self.score_thresh).nonzero()[:, 0]

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Objects:
        kept = grouped_nms(boxes, scores, labels, self.nms_threshold)[: self.limit]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def without_empty(detections: Objects) -> Objects:
    """Returns the detections whose boxes, once cut to the image, have an area."""
    kept = (area(detections["boxes"]) > 0).nonzero()[:, 0]
    return {name: values[kept] for name, values in detections.items()}
