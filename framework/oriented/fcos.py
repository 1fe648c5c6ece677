"""FCOS for oriented boxes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS
from framework.detection import GroundTruth, OneStage, Pyramid, check_size

from .boxes import from_corners, offsets_in
from .nms import OrientedFilter

Maker = Callable[..., Any]
Objects = dict[str, Tensor]


@MODELS.register("oriented_fcos", task="oriented", channels_last=True, check_arg=check_size)
class OrientedFcos(OneStage):
    """FCOS for oriented boxes: one from every position near an object's centre, with no anchors."""

    allows_static_shapes = True

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_anchors: Maker,
        make_oriented_head: Maker,
        make_oriented_matcher: Maker,
        make_oriented_box_coder: Maker,
        make_oriented_box_loss: Maker,
        make_oriented_nms: Maker,
        make_fcos_class_loss: Maker,
        strides: tuple[int, ...] = (8, 16, 32, 64, 128),
        center_radius: float = 1.5,
        score_threshold: float = 0.2,
        candidates: int = 1000,
        detections_per_image: int = 100,
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        super().__init__(
            pyramid,
            num_classes=num_classes,
            head=make_oriented_head(in_channels=pyramid.channels, num_outputs=num_classes),
            anchors=make_anchors(strides=strides, sizes=[(stride,) for stride in strides], aspect_ratios=(1.0,)),
            matcher=make_oriented_matcher(center_radius=center_radius),
            coder=make_oriented_box_coder(),
            box_loss=make_oriented_box_loss(),
            class_loss=make_fcos_class_loss(num_classes=num_classes),
            detection_filter=OrientedFilter(score_threshold, detections_per_image, make_oriented_nms, candidates),
            candidates=candidates,
        )

    def ground_truth(self, targets: list[Objects]) -> GroundTruth:
        truth = GroundTruth(targets)
        truth.boxes = from_corners(truth.padded("contours"))
        return truth

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        offsets = torch.stack(offsets_in(objects, (anchors[:, :2] + anchors[:, 2:]) / 2), 1).abs()
        # FCOS's centre-ness, but a side counts as two strides at least: all of a thin box's positions may miss it.
        halves = (objects[:, 2:4] / 2).maximum(anchors[:, 2:] - anchors[:, :2])
        centerness = ((halves - offsets).clamp(min=0) / (halves + offsets)).prod(1).sqrt()
        loss = functional.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][:, 0], centerness, reduction="none")
        return super().foreground_losses(outputs, anchors, objects) | {"bbox_ctrness": loss}

    def scores(self, outputs: Objects) -> Tensor:
        return (super().scores(outputs) * outputs["bbox_ctrness"].sigmoid()).sqrt()

    def select(self, boxes: Tensor, scores: Tensor, labels: Tensor, size: tuple[int, int]) -> Objects:
        return self.filter(boxes, scores, labels)  # the task cuts them to the image
