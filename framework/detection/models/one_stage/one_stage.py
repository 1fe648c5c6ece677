"""The base class of the one-stage detectors, RetinaNet and FCOS."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework import ImageBatch

from ...ops.boxes import at_most, clip_boxes
from ..detector import Detector, Pyramid, in_fp32
from ..parts.box_coders import BoxCoder
from ..parts.box_losses import BoxLoss, box_loss_rows
from ..parts.call_parameters import asks_for
from ..parts.class_losses import ClassLoss, FocalLoss, one_hot
from ..parts.detection_filter import DetectionFilter, without_empty
from ..parts.ground_truth import IGNORED, GroundTruth, MatchContext, Matcher, Objects

STRIDES = (8, 16, 32, 64, 128)


class OneStage(Detector):
    """Runs a dense head on the pyramid, and trains it by a classification loss and a box loss.

    The head returns a dict of (N, A, ...) tensors, with `cls_logits` and `bbox_regression`. One that has a
    `compute_loss`, as torchvision's do, gives the losses itself.

    Args:
        candidates: the most boxes of each level that reach NMS.
        class_loss: the classification loss. None means the focal loss.
    """

    boxes_only = True
    clips_before_nms = True

    def __init__(
        self,
        pyramid: Pyramid,
        *,
        num_classes: int,
        head: nn.Module,
        anchors: Any,
        matcher: Matcher,
        coder: BoxCoder,
        box_loss: BoxLoss,
        detection_filter: DetectionFilter,
        class_loss: Callable[..., Tensor] | None = None,
        candidates: int = 1000,
    ) -> None:
        super().__init__()
        self.backbone = pyramid.backbone
        self.head: Any = in_fp32(head)  # before the neck, since a checkpoint's optimizer state goes by this order
        self.attach(pyramid)
        self.anchors, self.matcher, self.coder, self.box_loss = anchors, matcher, coder, box_loss
        self.class_loss = ClassLoss(FocalLoss() if class_loss is None else class_loss, num_classes)
        self.filter, self.candidates = detection_filter, candidates
        self._matcher_sees_predictions = asks_for(matcher, "context")

    def losses(self, images: ImageBatch, maps: list[Tensor], truth: GroundTruth) -> Objects:
        outputs, levels = self.head(maps), self.anchors(images.tensors, maps)
        anchors, level_sizes = torch.cat(levels), [len(each) for each in levels]
        context = self._context(outputs, anchors, truth) if self._matcher_sees_predictions else None
        if hasattr(self.head, "compute_loss"):
            matches = truth.match(self.matcher, anchors, level_sizes, context)
            return self.head.compute_loss(truth.targets, outputs, [anchors] * len(matches), list(matches))

        matches, scores, weights = truth.assign(self.matcher, anchors, level_sizes, context)
        rows, anchors, objects = truth.foreground(matches, anchors)
        foreground = {name: rows.of(values) for name, values in outputs.items() if name != "cls_logits"}
        weights = None if weights is None else rows.fill(rows.of(weights), 0)
        losses = {"classification": self._class_loss(outputs["cls_logits"], truth.labels_of(matches), scores)}
        for name, values in self.foreground_losses(foreground, anchors, objects).items():
            losses[name] = rows.sum(values, f"The loss {name}", weights)
        normaliser = self.normaliser(rows.total(weights))
        return {name: loss / normaliser for name, loss in losses.items()}

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        """Returns named (R, ...) losses. The arguments have a row for each foreground anchor, and maybe padding."""
        deltas = outputs["bbox_regression"]
        return {"bbox_regression": box_loss_rows(self.box_loss, self.coder, deltas, anchors, objects)}

    def normaliser(self, foreground: Tensor | float) -> Tensor | float:
        """Returns what the losses are divided by, from the summed weight of the batch's foreground anchors."""
        return foreground

    def scores(self, outputs: Objects) -> Tensor:
        """Returns (..., A, K) scores from the head's outputs, which are one image's or a batch's."""
        return self.class_loss.scores(outputs["cls_logits"], torch.sigmoid)

    def detect(self, images: ImageBatch, maps: list[Tensor]) -> list[Objects]:
        outputs, levels = self.head(maps), self.anchors(images.tensors, maps)
        return [
            self.select(*self._candidates({name: values[image] for name, values in outputs.items()}, levels), size)
            for image, size in enumerate(images.sizes)
        ]

    def select(self, boxes: Tensor, scores: Tensor, labels: Tensor, size: tuple[int, int]) -> Objects:
        """Returns the detections of an image of (height, width) `size`, from its candidates as the coder gave them."""
        if self.clips_before_nms:
            return self.filter(clip_boxes(boxes[None], [size])[0], scores, labels)
        kept = self.filter(boxes, scores, labels)
        return without_empty(kept | {"boxes": clip_boxes(kept["boxes"][None], [size])[0]})

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of the head, which has all the classes for each anchor in turn."""
        return [row % num_classes for row in range(rows)]

    @torch.no_grad()
    def _context(self, outputs: Objects, anchors: Tensor, truth: GroundTruth) -> MatchContext:
        deltas = outputs["bbox_regression"]
        boxes = self.coder.decode(deltas, anchors.expand(len(deltas), -1, -1))
        return MatchContext(boxes, self.scores(outputs), truth.labels, truth.is_real)

    def _class_loss(self, logits: Tensor, labels: Tensor, scores: Tensor | None) -> Tensor:
        """Returns the summed loss of (N, A, K) logits. (N, A) `labels` are negative where there is no object."""
        targets = one_hot(labels, logits)
        if scores is not None:
            targets = targets * scores.where(labels >= 0, 0)[..., None]
        return self.class_loss(logits.flatten(0, 1), targets.flatten(0, 1), labels.flatten() != IGNORED)

    def _candidates(self, outputs: Objects, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the boxes, scores and labels of the best of each level, from the head's outputs for one image."""
        scores, counts = self.scores(outputs), [each.shape[0] for each in levels]
        classes, found = scores.shape[1], []
        for own, deltas, anchors in zip(
            scores.split(counts), outputs["bbox_regression"].split(counts), levels, strict=True
        ):
            high = self.filter.above_threshold(own.flatten())
            high_scores = own.flatten()[high]
            best, places = high_scores.topk(at_most(self.filter.raise_limit(self.candidates, high_scores), high))
            rows = high[places].div(classes, rounding_mode="floor")
            found.append((self.coder.decode(deltas[rows], anchors[rows]), best, high[places] % classes))
        boxes, scores, labels = (torch.cat(each) for each in zip(*found, strict=True))
        return boxes, scores, labels
