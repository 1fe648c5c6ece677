"""RetinaNet (Lin et al., 2017)."""

import torch
from torch import Tensor, nn

from framework import MODELS, UserError

from ...weights.torchvision_names import from_torchvision_retinanet
from ..detector import Maker, Pyramid
from ..parts.detection_filter import DetectionFilter
from ..parts.sizes import check_size
from .one_stage import STRIDES, OneStage

_FIRST_NORMALISER = 100.0  # Detectron2's


@MODELS.register("retinanet", task="detection", channels_last=True, check_arg=check_size)
class RetinaNet(OneStage):
    """RetinaNet: anchors of three sizes and each aspect ratio at every position, trained by focal loss.

    A level's smallest anchor is `anchor_scale` times its stride. `whole_sizes` rounds the sizes down, and
    `clips_before_nms` cuts boxes to the image before they are compared: torchvision does both, and Detectron2 neither.
    The losses are divided by the batch's number of foreground anchors or, with `loss_momentum`, by its running mean.
    """

    allows_static_shapes = True
    optional_tensors = ("loss_normaliser",)
    loss_normaliser: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_retinanet_head: Maker,
        make_anchors: Maker,
        make_retinanet_matcher: Maker,
        make_retinanet_box_coder: Maker,
        make_retinanet_box_loss: Maker,
        strides: tuple[int, ...] = STRIDES,
        anchor_scale: float = 4.0,
        aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        foreground_iou: float = 0.5,
        background_iou: float = 0.4,
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        candidates: int = 1000,
        detections_per_image: int = 100,
        whole_sizes: bool = True,
        clips_before_nms: bool = True,
        loss_momentum: float = 0.0,
        make_retinanet_class_loss: Maker | None = None,
        make_nms: Maker | None = None,
    ) -> None:
        if loss_momentum >= 1:
            raise UserError(f"MODEL.ARGS.loss_momentum is from 0 to under 1, such as 0.9, not {loss_momentum}.")
        pyramid, rounded = Pyramid(backbone, make_neck, strides), int if whole_sizes else float
        sizes = [[rounded(anchor_scale * stride * 2 ** (step / 3)) for step in range(3)] for stride in strides]
        anchors = make_anchors(strides=strides, sizes=sizes, aspect_ratios=aspect_ratios)
        super().__init__(
            pyramid,
            num_classes=num_classes,
            head=make_retinanet_head(
                in_channels=pyramid.channels, num_anchors=anchors.num_anchors, num_outputs=num_classes
            ),
            anchors=anchors,
            matcher=make_retinanet_matcher(
                foreground_iou=foreground_iou, background_iou=background_iou, keeps_best=True
            ),
            coder=make_retinanet_box_coder(),
            box_loss=make_retinanet_box_loss(),
            class_loss=make_retinanet_class_loss(num_classes=num_classes) if make_retinanet_class_loss else None,
            detection_filter=DetectionFilter(score_threshold, nms_threshold, detections_per_image, make_nms),
            candidates=candidates,
        )
        self.clips_before_nms, self._momentum = clips_before_nms, loss_momentum
        if loss_momentum:
            self.register_buffer("loss_normaliser", torch.tensor(_FIRST_NORMALISER))

    def normaliser(self, foreground: Tensor | float) -> Tensor | float:
        if not self._momentum:
            return foreground
        mean = self._momentum * self.loss_normaliser + (1 - self._momentum) * foreground
        self.loss_normaliser.copy_(mean)
        return mean

    def rename_weight(self, key: str) -> str:
        return from_torchvision_retinanet(key)
