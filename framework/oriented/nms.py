"""NMS by the exact IoU of oriented boxes, and the layer that applies it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.detection import SUPPRESSORS, DetectionFilter, check_size

from .boxes import to_corners, upright_boxes
from .polygons import Polygons


@SUPPRESSORS.register("oriented_nms", check_arg=check_size)
class OrientedNms:
    """Drops each oriented box that overlaps a better one of its class by over `iou_threshold`. It runs on the CPU."""

    def __init__(self, iou_threshold: float = 0.4, across_classes: bool = False) -> None:
        self.iou_threshold, self.across_classes = iou_threshold, across_classes

    def __call__(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        order = scores.argsort(descending=True, stable=True)
        corners = to_corners(boxes[order].detach().cpu().double()).nan_to_num(0, 0, 0)
        shapes, groups = Polygons(corners.numpy()), labels[order].cpu().numpy() * (not self.across_classes)
        share = self.iou_threshold / (1 + self.iou_threshold)  # of two boxes' summed areas, at that IoU
        is_kept = np.ones(len(order), dtype=bool)
        for row in (row for row in range(len(order)) if is_kept[row]):
            rivals = row + 1 + np.flatnonzero(is_kept[row + 1 :] & (groups[row + 1 :] == groups[row]))
            for shared in (shapes.most_shared, shapes.shared):  # the cheap test first
                rivals = rivals[shared(row, shapes, rivals) > share * (shapes.areas[row] + shapes.areas[rivals])]
            is_kept[rivals] = False
        kept = order[torch.from_numpy(is_kept).to(order.device)]
        return kept, scores[kept]


class OrientedFilter(DetectionFilter):
    """Turns an image's scored (D, 5) boxes into detections, with their `corners` and upright `boxes`."""

    def __init__(self, score_threshold: float, limit: int, make_nms: Callable[..., Any], candidates: int = 0) -> None:
        super().__init__(score_threshold, 1, limit)
        self.nms, self._candidates = make_nms(score_threshold=score_threshold), candidates

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
        found = super().forward(boxes, scores, labels)
        corners = to_corners(found["boxes"])
        return found | {"boxes": upright_boxes(corners), "corners": corners}

    @contextmanager
    def without_nms(self) -> Iterator[None]:
        """Makes the layer return the best of its candidates, as an exported graph does."""
        nms, limit = self.nms, self.limit
        self.nms, self.limit = _sort, self._candidates
        try:
            yield
        finally:
            self.nms, self.limit = nms, limit


def _sort(boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    best, order = scores.topk(scores.shape[0])
    return order, best
