"""The built-in heads that predict for each region, from its pooled features of the shape (R, C, S, S)."""

from collections import OrderedDict
from typing import Literal

from torch import nn
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn

from ...keys import HEADS
from ..parts.norms import NORM_LAYERS, Norm
from ..parts.sizes import check_size
from .mask_head import MaskHead

# Whose initial weights. Detectron2's last layers start near zero, and so do the first predictions' errors.
Init = Literal["torchvision", "detectron2"]


@HEADS.register("two_fc", part="ROI_BOX_HEAD", check_arg=check_size)
def two_fc(
    in_channels: int,
    pooled_size: int,
    num_outputs: int,
    width: int = 1024,
    class_agnostic: bool = False,
    init: Init = "torchvision",
) -> nn.Module:
    """For MODEL.ROI_BOX_HEAD: two linear layers, and then class logits, and a box for each class or one for all."""
    features = faster_rcnn.TwoMLPHead(in_channels * pooled_size**2, width)
    return _box_head(features, width, num_outputs, class_agnostic, init)


@HEADS.register("conv_fc", part="ROI_BOX_HEAD", check_arg=check_size)
def conv_fc(
    in_channels: int,
    pooled_size: int,
    num_outputs: int,
    convs: int = 4,
    channels: int = 256,
    width: int = 1024,
    norm: Norm = "none",
    class_agnostic: bool = False,
    init: Init = "torchvision",
) -> nn.Module:
    """For MODEL.ROI_BOX_HEAD: convolutions and one linear layer, and then the same outputs as two_fc."""
    shape = (in_channels, pooled_size, pooled_size)
    features = faster_rcnn.FastRCNNConvFCHead(shape, [channels] * convs, [width], NORM_LAYERS[norm])
    return _box_head(features, width, num_outputs, class_agnostic, init)


@HEADS.register("conv_mask", part="ROI_MASK_HEAD", check_arg=check_size)
def conv_mask(
    in_channels: int,
    num_outputs: int,
    convs: int = 4,
    channels: int = 256,
    norm: Norm = "none",
    init: Init = "torchvision",
) -> nn.Module:
    """For MODEL.ROI_MASK_HEAD: convolutions, and then a mask of twice the pooled size for each class."""
    features = mask_rcnn.MaskRCNNHeads(in_channels, [channels] * convs, 1, NORM_LAYERS[norm])
    predictor = mask_rcnn.MaskRCNNPredictor(channels if convs else in_channels, channels, num_outputs)
    if init == "detectron2":
        nn.init.zeros_(predictor.conv5_mask.bias)
        _start_small(predictor.mask_fcn_logits, 0.001)
    return MaskHead(OrderedDict(features=features, predictor=predictor))


@HEADS.register("conv_keypoint", part="ROI_KEYPOINT_HEAD", check_arg=check_size)
def conv_keypoint(in_channels: int, num_outputs: int, convs: int = 8, channels: int = 512) -> nn.Module:
    """For MODEL.ROI_KEYPOINT_HEAD: convolutions, and then a heat map of four times the pooled size for each point."""
    features = keypoint_rcnn.KeypointRCNNHeads(in_channels, [channels] * convs)
    return _head(features, keypoint_rcnn.KeypointRCNNPredictor(channels if convs else in_channels, num_outputs))


def _box_head(features: nn.Module, width: int, num_outputs: int, class_agnostic: bool, init: Init) -> nn.Module:
    predictor = faster_rcnn.FastRCNNPredictor(width, num_outputs)
    if class_agnostic:
        predictor.bbox_pred = nn.Linear(width, 4)
    if init == "detectron2":
        for layer in features.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.bias)
        _start_small(predictor.cls_score, 0.01)
        _start_small(predictor.bbox_pred, 0.001)
    return _head(features, predictor)


def _start_small(layer: nn.Module, deviation: float) -> None:
    nn.init.normal_(layer.get_parameter("weight"), std=deviation)
    nn.init.zeros_(layer.get_parameter("bias"))


def _head(features: nn.Module, predictor: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(features=features, predictor=predictor))
