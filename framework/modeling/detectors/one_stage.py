"""RetinaNet and FCOS: torchvision's matching, losses and decoding, without its resizing and normalising."""

from typing import Any

from torch import Tensor, nn
from torchvision.models import detection

from framework.modeling.detectors.detector import Anchors, Detector, Maker, Objects, Pyramid, in_fp32
from framework.modeling.detectors.torchvision_names import our_retinanet_name
from framework.registry import MODELS
from framework.structures import ImageBatch

_STRIDES = (8, 16, 32, 64, 128)


class OneStage(Detector):
    head: nn.Module
    anchor_generator: Anchors
    compute_loss: Any
    postprocess_detections: Any

    def attach(self, pyramid: Pyramid) -> None:
        del self.transform
        super().attach(pyramid)

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None) -> Objects | list[Objects]:
        padded, maps = self.features(images)
        outputs, anchors = self.head(maps), self.anchor_generator(padded, maps)
        per_place = self.anchor_generator.num_anchors_per_location()[0]
        per_level = [per_place * each.shape[-2] * each.shape[-1] for each in maps]
        if self.training and targets is not None:
            return self._losses(targets, outputs, anchors, per_level)
        by_level = {name: list(values.split(per_level, dim=1)) for name, values in outputs.items()}
        return self.postprocess_detections(by_level, [list(each.split(per_level)) for each in anchors], images.sizes)

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of the head, which has all the classes for each anchor in turn."""
        return [row % num_classes for row in range(rows)]

    def _losses(self, targets: list[Objects], outputs: Objects, anchors: list[Tensor], per_level: list[int]) -> Objects:
        raise NotImplementedError


@MODELS.register("retinanet", task="detection", channels_last=True)
class RetinaNet(OneStage, detection.RetinaNet):
    """RetinaNet: anchors of three sizes and each aspect ratio at every position, trained by focal loss.

    A level's smallest anchor is `anchor_scale` times its stride.
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_retinanet_head: Maker,
        strides: tuple[int, ...] = _STRIDES,
        anchor_scale: float = 4.0,
        aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        foreground_iou: float = 0.5,
        background_iou: float = 0.4,
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        candidates: int = 1000,
        detections_per_image: int = 100,
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        sizes = tuple(tuple(int(anchor_scale * stride * 2 ** (step / 3)) for step in range(3)) for stride in strides)
        head = make_retinanet_head(
            in_channels=pyramid.channels, num_anchors=3 * len(aspect_ratios), num_outputs=num_classes
        )
        super().__init__(
            pyramid.neck,
            num_classes,
            anchor_generator=Anchors(sizes, aspect_ratios),
            head=in_fp32(head),
            fg_iou_thresh=foreground_iou,
            bg_iou_thresh=min(background_iou, foreground_iou),
            score_thresh=score_threshold,
            nms_thresh=nms_threshold,
            topk_candidates=candidates,
            detections_per_img=detections_per_image,
        )
        self.attach(pyramid)

    def rename_weight(self, key: str) -> str:
        return our_retinanet_name(key)

    def _losses(self, targets: list[Objects], outputs: Objects, anchors: list[Tensor], per_level: list[int]) -> Objects:
        return self.compute_loss(targets, outputs, anchors)


@MODELS.register("fcos", task="detection", channels_last=True)
class Fcos(OneStage, detection.FCOS):
    """FCOS: a box from every position within `center_radius` strides of an object's centre, with no anchors."""

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_fcos_head: Maker,
        strides: tuple[int, ...] = _STRIDES,
        center_radius: float = 1.5,
        score_threshold: float = 0.2,
        nms_threshold: float = 0.6,
        candidates: int = 1000,
        detections_per_image: int = 100,
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        super().__init__(
            pyramid.neck,
            num_classes,
            anchor_generator=Anchors(tuple(strides), (1.0,)),
            head=in_fp32(make_fcos_head(in_channels=pyramid.channels, num_anchors=1, num_outputs=num_classes)),
            center_sampling_radius=center_radius,
            score_thresh=score_threshold,
            nms_thresh=nms_threshold,
            topk_candidates=candidates,
            detections_per_img=detections_per_image,
        )
        self.attach(pyramid)

    def _losses(self, targets: list[Objects], outputs: Objects, anchors: list[Tensor], per_level: list[int]) -> Objects:
        return self.compute_loss(targets, outputs, anchors, per_level)
