"""The base class of the one-stage detectors, RetinaNet and FCOS."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from framework.detection.models.detector import Detector, Pyramid, in_fp32
from framework.detection.models.parts.box_coders import BoxCoder
from framework.detection.models.parts.box_losses import BoxLoss, total_box_loss
from framework.detection.models.parts.detection_filter import DetectionFilter, without_empty
from framework.detection.models.parts.ground_truth import IGNORED, GroundTruth, Matcher, Objects
from framework.detection.ops.boxes import at_most, clip
from framework.structures import ImageBatch

STRIDES = (8, 16, 32, 64, 128)


class OneStage(Detector):
    """Runs a dense head on the pyramid, and trains it by focal loss and a box loss.

    A head that has a `compute_loss`, as torchvision's do, gives the losses itself.
    """

    boxes_only = True
    clips_before_nms = True

    def __init__(
        self,
        pyramid: Pyramid,
        head: nn.Module,
        anchors: Any,
        matcher: Matcher,
        coder: BoxCoder,
        box_loss: BoxLoss,
        detection_filter: DetectionFilter,
        candidates: int,
    ) -> None:
        super().__init__()
        self.backbone = pyramid.backbone
        self.head: Any = in_fp32(head)  # before the neck, since a checkpoint's optimizer state goes by this order
        self.attach(pyramid)
        self.anchors, self.matcher, self.coder, self.box_loss = anchors, matcher, coder, box_loss
        self.filter, self.candidates = detection_filter, candidates

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None) -> Objects | list[Objects]:
        """Returns a dict of losses in training, and otherwise each image's `boxes`, `scores` and `labels`."""
        padded, maps = self.features(images)
        outputs, levels = self.head(maps), self.anchors(padded, maps)
        if not self.training or targets is None:
            return [
                self._detect({name: values[image] for name, values in outputs.items()}, levels, size)
                for image, size in enumerate(images.sizes)
            ]
        truth, anchors = GroundTruth(targets), torch.cat(levels)
        matches = truth.match(self.matcher, anchors, [len(each) for each in levels])
        if hasattr(self.head, "compute_loss"):
            return self.head.compute_loss(targets, outputs, [anchors] * len(targets), list(matches))
        images_and_anchors = torch.where(matches >= 0)
        foreground = {name: values[images_and_anchors] for name, values in outputs.items() if name != "cls_logits"}
        objects = truth.boxes[images_and_anchors[0], matches[images_and_anchors]]
        losses = {"classification": _focal_loss(outputs["cls_logits"], truth.labels_of(matches))}
        losses |= self.foreground_losses(foreground, anchors[images_and_anchors[1]], objects)
        normaliser = self.normaliser(max(len(objects), 1))
        return {name: loss / normaliser for name, loss in losses.items()}

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        """Returns the summed losses of the foreground anchors. All arguments have a row for each."""
        return {
            "bbox_regression": total_box_loss(self.box_loss, self.coder, outputs["bbox_regression"], anchors, objects)
        }

    def normaliser(self, foreground: int) -> Tensor | float:
        """Returns what the losses are divided by, from the number of the batch's foreground anchors."""
        return foreground

    def scores(self, outputs: Objects) -> Tensor:
        """Returns (A, K) scores from the head's outputs for one image."""
        return outputs["cls_logits"].sigmoid()

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of the head, which has all the classes for each anchor in turn."""
        return [row % num_classes for row in range(rows)]

    def _detect(self, outputs: Objects, levels: Sequence[Tensor], size: tuple[int, int]) -> Objects:
        scores, counts = self.scores(outputs), [each.shape[0] for each in levels]
        classes, found = scores.shape[1], []
        for own, deltas, anchors in zip(
            scores.split(counts), outputs["bbox_regression"].split(counts), levels, strict=True
        ):
            high = self.filter.above_threshold(own.flatten())
            best, places = own.flatten()[high].topk(at_most(self.candidates, high))
            rows = high[places].div(classes, rounding_mode="floor")
            found.append((self.coder.decode(deltas[rows], anchors[rows]), best, high[places] % classes))
        boxes, scores, labels = (torch.cat(each) for each in zip(*found, strict=True))
        if self.clips_before_nms:
            return self.filter(clip(boxes[None], [size])[0], scores, labels)
        kept = self.filter(boxes, scores, labels)
        return without_empty(kept | {"boxes": clip(kept["boxes"][None], [size])[0]})


def _focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the summed focal loss of (N, A, K) logits. (N, A) `labels` are negative where there is no object."""
    wanted = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    return (sigmoid_focal_loss(logits, wanted.to(logits.dtype)) * (labels != IGNORED)[..., None]).sum()
