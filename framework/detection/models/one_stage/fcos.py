"""FCOS (Tian et al., 2019)."""

from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS

from ..detector import Maker, Pyramid
from ..parts.box_coders import DistanceCoder
from ..parts.detection_filter import DetectionFilter
from ..parts.ground_truth import Objects
from ..parts.sizes import check_size
from .one_stage import STRIDES, OneStage


@MODELS.register("fcos", task="detection", channels_last=True, check_arg=check_size)
class Fcos(OneStage):
    """FCOS: a box from every position within `center_radius` strides of an object's centre, with no anchors."""

    allows_static_shapes = True

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_fcos_head: Maker,
        make_anchors: Maker,
        make_fcos_matcher: Maker,
        make_fcos_box_coder: Maker,
        make_fcos_box_loss: Maker,
        strides: tuple[int, ...] = STRIDES,
        center_radius: float = 1.5,
        score_threshold: float = 0.2,
        nms_threshold: float = 0.6,
        candidates: int = 1000,
        detections_per_image: int = 100,
        make_fcos_class_loss: Maker | None = None,
        make_nms: Maker | None = None,
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        # A position is an anchor of its stride's size, which is the unit of the distances.
        anchors = make_anchors(strides=strides, sizes=[(stride,) for stride in strides], aspect_ratios=(1.0,))
        super().__init__(
            pyramid,
            num_classes=num_classes,
            head=make_fcos_head(in_channels=pyramid.channels, num_anchors=anchors.num_anchors, num_outputs=num_classes),
            anchors=anchors,
            matcher=make_fcos_matcher(center_radius=center_radius),
            coder=make_fcos_box_coder(),
            box_loss=make_fcos_box_loss(),
            class_loss=make_fcos_class_loss(num_classes=num_classes) if make_fcos_class_loss else None,
            detection_filter=DetectionFilter(score_threshold, nms_threshold, detections_per_image, make_nms),
            candidates=candidates,
        )

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        losses = super().foreground_losses(outputs, anchors, objects)
        if "bbox_ctrness" not in outputs:
            return losses
        # A plugin's matcher may choose a position outside its object, whose centre-ness is then 0.
        before, after = DistanceCoder().encode(objects, anchors).clamp(min=0).chunk(2, 1)
        centerness = (before.minimum(after) / before.maximum(after)).prod(1).sqrt()
        loss = functional.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][:, 0], centerness, reduction="none")
        return losses | {"bbox_ctrness": loss}

    def scores(self, outputs: Objects) -> Tensor:
        scores = super().scores(outputs)
        return (scores * outputs["bbox_ctrness"].sigmoid()).sqrt() if "bbox_ctrness" in outputs else scores
