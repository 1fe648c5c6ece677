"""FCOS's head, with the numbers of an oriented box in place of the four distances."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from framework.detection import HEADS, check_size

_FIRST_SIDE = 6  # of an untrained box, in strides


@HEADS.register("oriented_towers", part="ORIENTED_HEAD", check_arg=check_size)
class OrientedTowers(nn.Module):
    """For MODEL.ORIENTED_HEAD: one tower of convolutions for classes, and one for boxes and centre-ness.

    The towers have the names of FCOS's, whose weights they can start from.
    """

    def __init__(
        self,
        in_channels: int,
        num_outputs: int,
        num_deltas: int = 7,
        convs: int = 4,
        norm: Literal["group", "batch", "none"] = "group",
    ) -> None:
        super().__init__()
        towers = HEADS.get("fcos_towers")(in_channels, num_outputs, convs, norm)
        self.classification_head, upright = towers.classification_head, towers.regression_head
        codes = nn.Conv2d(in_channels, num_deltas, 3, padding=1)
        nn.init.normal_(codes.weight, std=0.01)
        codes.bias = nn.Parameter(torch.eye(num_deltas)[2] * math.log(_FIRST_SIDE))
        self.regression_head = nn.ModuleDict(
            {"conv": upright.conv, "codes": codes, "bbox_ctrness": upright.bbox_ctrness}
        )

    def forward(self, maps: list[Tensor]) -> dict[str, Tensor]:
        hidden = [self.regression_head["conv"](each) for each in maps]
        codes, centerness = (
            torch.cat([self.regression_head[name](each).flatten(2).transpose(1, 2) for each in hidden], 1)
            for name in ("codes", "bbox_ctrness")
        )
        return {"cls_logits": self.classification_head(maps), "bbox_regression": codes, "bbox_ctrness": centerness}
