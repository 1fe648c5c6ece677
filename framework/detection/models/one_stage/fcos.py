"""FCOS (Tian et al., 2019)."""

from torch import Tensor, nn
from torch.nn import functional

from framework.detection.models.detector import Maker, Pyramid
from framework.detection.models.one_stage.one_stage import STRIDES, OneStage
from framework.detection.models.parts.box_coders import DistanceCoder
from framework.detection.models.parts.detection_filter import DetectionFilter
from framework.detection.models.parts.ground_truth import Objects
from framework.detection.models.parts.sizes import check_size
from framework.registry import MODELS


@MODELS.register("fcos", task="detection", channels_last=True, check_arg=check_size)
class Fcos(OneStage):
    """FCOS: a box from every position within `center_radius` strides of an object's centre, with no anchors."""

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
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        # A position is an anchor of its stride's size, which is the unit of the distances.
        anchors = make_anchors(strides=strides, sizes=[(stride,) for stride in strides], aspect_ratios=(1.0,))
        super().__init__(
            pyramid,
            make_fcos_head(in_channels=pyramid.channels, num_anchors=anchors.num_anchors, num_outputs=num_classes),
            anchors,
            make_fcos_matcher(center_radius=center_radius),
            make_fcos_box_coder(),
            make_fcos_box_loss(),
            DetectionFilter(score_threshold, nms_threshold, detections_per_image),
            candidates,
        )

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        # A plugin's matcher may choose a position outside its object, whose centre-ness is then 0.
        before, after = DistanceCoder().encode(objects, anchors).clamp(min=0).chunk(2, 1)
        centerness = (before.minimum(after) / before.maximum(after)).prod(1).sqrt()
        loss = functional.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][:, 0], centerness, reduction="sum")
        return super().foreground_losses(outputs, anchors, objects) | {"bbox_ctrness": loss}

    def scores(self, outputs: Objects) -> Tensor:
        return (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
