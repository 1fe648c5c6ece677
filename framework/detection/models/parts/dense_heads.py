"""The built-in heads that predict at every position of the pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import fcos, retinanet, rpn

from framework import is_sharded

from ...keys import HEADS
from ...ops.boxes import to_device
from ..detector import is_hooked
from .norms import NORM_LAYERS, Norm
from .sizes import check_size


@HEADS.register("rpn", part="RPN_HEAD", check_arg=check_size)
class RpnHead(rpn.RPNHead):
    """For MODEL.RPN_HEAD: convolutions, and then each anchor's objectness and box."""

    def __init__(self, in_channels: int, num_anchors: int, convs: int = 1) -> None:
        super().__init__(in_channels, num_anchors, conv_depth=convs)

    @property
    def is_local(self) -> bool:
        """Tells whether `at_anchors` gives what `forward` does, which a subclass or a hook may have changed."""
        return type(self) is RpnHead and len(self.conv) == 1 and not (is_hooked(self.modules()) or is_sharded(self))

    def at_anchors(self, maps: Sequence[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (N, S) logits and (N, S, 4) deltas of some anchors, from the 3×3 patch under each alone.

        `anchors` (N, S) counts through the levels, their rows and columns, and each position's anchors.
        """
        per_position = self.cls_logits.out_channels
        patches = _patches(maps, anchors.div(per_position, rounding_mode="floor"))
        hidden = _at_one_position(self.conv[0][0], patches.flatten(2)).relu()
        logits, deltas = _at_one_position(self.cls_logits, hidden), _at_one_position(self.bbox_pred, hidden)
        is_own = anchors[..., None] % per_position == torch.arange(per_position, device=anchors.device)
        return logits.where(is_own, 0).sum(-1), deltas.unflatten(-1, (-1, 4)).where(is_own[..., None], 0).sum(-2)


def _at_one_position(conv: Any, patches: Tensor) -> Tensor:
    """Returns a convolution's output for patches that are flattened by row, column and channel."""
    # The bias is added apart: autocast has cached its copy from the dense pass, which takes no gradient.
    return functional.linear(patches, conv.weight.permute(0, 2, 3, 1).flatten(1)) + conv.bias


def _patches(maps: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Returns (N, S, 9, C): the values around (N, S) positions, with zeros beyond a map's edge."""
    table = torch.cat([each.flatten(2).mT for each in maps], 1)
    heights, widths = to_device([each.shape[2:] for each in maps], positions).T
    ends = (heights * widths).cumsum(0)
    level = (positions[..., None] >= ends).sum(-1, keepdim=True)
    height, width, start = heights[level], widths[level], (ends - heights * widths)[level]
    own, steps = positions[..., None] - start, torch.arange(9, device=positions.device)
    rows, columns = own // width + steps // 3 - 1, own % width + steps % 3 - 1
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    images = torch.arange(len(table), device=table.device)[:, None, None]
    places = (start + rows * width + columns).where(is_inside, 0) + images * table.shape[1]
    return functional.embedding(places, table.flatten(0, 1)) * is_inside[..., None]


class _Towers(nn.Module):
    """Runs a tower for classes and one for boxes. It has no `compute_loss`, so the model's parts make the losses."""

    def __init__(self, classification_head: nn.Module, regression_head: nn.Module) -> None:
        super().__init__()
        self.classification_head, self.regression_head = classification_head, regression_head

    def forward(self, maps: list[Tensor]) -> dict[str, Tensor]:
        outputs = {"cls_logits": self.classification_head(maps)}
        if isinstance(boxes := self.regression_head(maps), tuple):
            return outputs | {"bbox_regression": boxes[0], "bbox_ctrness": boxes[1]}
        return outputs | {"bbox_regression": boxes}


class _Distances(nn.Module):
    """FCOS's box tower with signed distances, or without its centre-ness. Its weights keep their names."""

    def __init__(self, tower: fcos.FCOSRegressionHead, centerness: bool, signed: bool) -> None:
        super().__init__()
        self.conv, self.bbox_reg, self._is_signed = tower.conv, tower.bbox_reg, signed
        self.bbox_ctrness = tower.bbox_ctrness if centerness else None

    def forward(self, maps: list[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        hidden = [self.conv(each) for each in maps]

        def predict(layer: nn.Module) -> Tensor:
            return torch.cat([layer(each).flatten(2).transpose(1, 2) for each in hidden], 1)

        distances = predict(self.bbox_reg)
        # Opposite sides that have crossed change places, so that no box is inside out.
        distances = distances.maximum(-distances.roll(2, -1)) if self._is_signed else distances.relu()
        return distances if self.bbox_ctrness is None else (distances, predict(self.bbox_ctrness))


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
    return _Towers(head.classification_head, head.regression_head)


@HEADS.register("fcos_towers", part="FCOS_HEAD", check_arg=check_size)
def fcos_head(
    in_channels: int,
    num_outputs: int,
    convs: int = 4,
    norm: Norm = "group",
    first_distance: float = 0.0,
    centerness: bool = True,
    signed: bool = False,
) -> nn.Module:
    """For MODEL.FCOS_HEAD: one tower of convolutions for classes, and one for boxes and centre-ness.

    An untrained box's sides are `first_distance` strides away. Targets reach 8, which is far from 0 for a short run.
    Without `centerness`, a detection's score is that of its class alone. With `signed`, a distance may be negative, so
    that a position can predict a tiny or thin object that lies beside it.
    """
    norm_layer = NORM_LAYERS[norm] or nn.Identity
    head = fcos.FCOSHead(in_channels, 1, num_outputs, num_convs=0)  # its own towers have no choice of norm
    head.classification_head = fcos.FCOSClassificationHead(in_channels, 1, num_outputs, convs, norm_layer=norm_layer)
    head.regression_head = fcos.FCOSRegressionHead(in_channels, 1, convs, norm_layer)
    nn.init.constant_(head.regression_head.bbox_reg.bias, first_distance)
    boxes = head.regression_head
    return _Towers(
        head.classification_head, _Distances(boxes, centerness, signed) if signed or not centerness else boxes
    )
