"""RetinaNet, with torchvision's matching, losses and decoding, but not its resizing and normalising."""

from torch import Tensor, nn
from torchvision.models import detection

from framework.modeling.detectors.detector import Anchors, Maker, Objects, Pyramid, in_fp32
from framework.modeling.detectors.one_stage import STRIDES, OneStage
from framework.modeling.detectors.sizes import check_size
from framework.modeling.detectors.torchvision_names import from_torchvision_retinanet
from framework.registry import MODELS


@MODELS.register("retinanet", task="detection", channels_last=True, check_arg=check_size)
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
        strides: tuple[int, ...] = STRIDES,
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
        return from_torchvision_retinanet(key)

    def _losses(self, targets: list[Objects], outputs: Objects, anchors: list[Tensor], per_level: list[int]) -> Objects:
        return self.compute_loss(targets, outputs, anchors)
