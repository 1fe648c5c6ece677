"""torchvision's ResNets as backbones."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn
from torchvision import models

from framework.errors import UserError
from framework.modeling.backbones.folding import FOLDING_BLOCKS, conv_then_norm
from framework.registry import BACKBONES
from framework.weights.weight_file import Weights

_VARIANTS = (
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "resnext101_32x8d",
    "resnext101_64x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
)
_CHILDREN = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")
# ReLU and max-pooling commute. With the pooling first, ReLU has a quarter of the values to go through.
_STAGES = ("conv1", "bn1", "maxpool", "relu", *_CHILDREN[4:])


class ResNet(nn.Sequential):
    """A ResNet up to its last feature map, (N, out_channels, H / 32, W / 32), under torchvision's names."""

    out_channels: int
    head_name = "fc"
    states_its_layout = False  # whether ARGS give both `stride_in_1x1` and `input_format`
    takes_bgr = False  # its first layer does. Its input is RGB all the same

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.flip(1) if self.takes_bgr else images)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Returns the outputs of the four stages, at strides of 4 to 32."""
        maps = []
        images = conv_then_norm(self.conv1, self.bn1, images.flip(1) if self.takes_bgr else images)
        for name, layer in list(self.named_children())[2:]:
            images = layer(images)
            if name.startswith("layer"):
                maps.append(images)
        return maps

    def stage_parameters(self) -> list[list[nn.Parameter]]:
        """Returns the parameters of the stem and of each stage, which FREEZE_AT counts."""
        stages = [("conv1", "bn1"), *((name,) for name in _CHILDREN[4:])]
        return [[weight for name in names for weight in self.get_submodule(name).parameters()] for names in stages]

    def rename_weight(self, key: str) -> str:
        """Maps the numbered keys of a script's `base_model = nn.Sequential(*children)` to torchvision's names."""
        numbered = re.fullmatch(r"base_model\.([0-7])\.(.+)", key)
        return f"{_CHILDREN[int(numbered[1])]}.{numbered[2]}" if numbered else key

    def check_weights(self, weights: Weights) -> None:
        """Refuses Detectron2's tensors unless ARGS say how to run them: they fit either way, and one gives nonsense."""
        if weights.library == "detectron2" and not self.states_its_layout:
            raise UserError(
                f"{weights.source} is Detectron2's, whose files do not say how their ResNet is laid out. Use a recipe "
                "such as detectron2/faster_rcnn_r50_fpn_1x, or give MODEL.BACKBONE.ARGS both `stride_in_1x1` and "
                "`input_format`. Detectron2's defaults are true and BGR."
            )


def _constructor(variant: str) -> Callable[..., ResNet]:
    def construct(
        zero_init_residual: bool = False,
        stride_in_1x1: bool | None = None,
        input_format: Literal["RGB", "BGR"] | None = None,
    ) -> ResNet:
        resnet = models.get_model(variant, zero_init_residual=zero_init_residual)
        backbone = ResNet(OrderedDict((name, getattr(resnet, name)) for name in _STAGES))
        backbone.out_channels = resnet.fc.in_features
        backbone.states_its_layout = stride_in_1x1 is not None and input_format is not None
        backbone.takes_bgr = input_format == "BGR"
        for block in backbone.modules():
            if stride_in_1x1 and isinstance(block, models.resnet.Bottleneck):
                block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
            if type(block) in FOLDING_BLOCKS:
                block.__class__ = FOLDING_BLOCKS[type(block)]
        return backbone

    construct.__doc__ = f"torchvision's {variant}, without its pooling and its head."
    return construct


for _variant in _VARIANTS:
    BACKBONES.register(_variant, loads_weights=False)(_constructor(_variant))
