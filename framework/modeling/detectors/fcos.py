"""FCOS, with torchvision's matching, losses and decoding, but not its resizing and normalising."""

from torch import Tensor, nn
from torchvision.models import detection

from framework.modeling.detectors.detector import Anchors, Maker, Objects, Pyramid, in_fp32
from framework.modeling.detectors.one_stage import STRIDES, OneStage
from framework.modeling.detectors.sizes import check_size
from framework.registry import MODELS


@MODELS.register("fcos", task="detection", channels_last=True, check_arg=check_size)
class Fcos(OneStage, detection.FCOS):
    """FCOS: a box from every position within `center_radius` strides of an object's centre, with no anchors."""

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_fcos_head: Maker,
        strides: tuple[int, ...] = STRIDES,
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
