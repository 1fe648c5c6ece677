"""The built-in heads that predict at every position of the pyramid."""

from torch import nn
from torchvision.models.detection import fcos, retinanet, rpn

from framework.modeling.detectors.sizes import check_size
from framework.modeling.norms import NORM_LAYERS, Norm
from framework.registry import HEADS


@HEADS.register("rpn", part="RPN_HEAD", check_arg=check_size)
def rpn_head(in_channels: int, num_anchors: int, convs: int = 1) -> nn.Module:
    """For MODEL.RPN_HEAD: convolutions, and then each anchor's objectness and box."""
    return rpn.RPNHead(in_channels, num_anchors, conv_depth=convs)


@HEADS.register("retinanet_towers", part="RETINANET_HEAD", check_arg=check_size)
def retinanet_head(
    in_channels: int, num_anchors: int, num_outputs: int, convs: int = 4, norm: Norm = "none"
) -> nn.Module:
    """For MODEL.RETINANET_HEAD: one tower of convolutions for classes, and one for boxes."""
    head = retinanet.RetinaNetHead(in_channels, num_anchors, num_outputs, NORM_LAYERS[norm])
    for tower in (head.classification_head, head.regression_head):
        while len(tower.conv) < convs:  # torchvision's are always four deep
            tower.conv.extend(retinanet.RetinaNetRegressionHead(in_channels, 1, NORM_LAYERS[norm]).conv)
        tower.conv = tower.conv[:convs]
    return head


@HEADS.register("fcos_towers", part="FCOS_HEAD", check_arg=check_size)
def fcos_head(
    in_channels: int, num_outputs: int, convs: int = 4, norm: Norm = "group", first_distance: float = 0.0
) -> nn.Module:
    """For MODEL.FCOS_HEAD: one tower of convolutions for classes, and one for boxes and centre-ness.

    An untrained box's sides are `first_distance` strides away. Targets reach 8, which is far from 0 for a short run.
    """
    norm_layer = NORM_LAYERS[norm] or nn.Identity
    head = fcos.FCOSHead(in_channels, 1, num_outputs, num_convs=0)  # its own towers have no choice of norm
    head.classification_head = fcos.FCOSClassificationHead(in_channels, 1, num_outputs, convs, norm_layer=norm_layer)
    head.regression_head = fcos.FCOSRegressionHead(in_channels, 1, convs, norm_layer)
    nn.init.constant_(head.regression_head.bbox_reg.bias, first_distance)
    return head
