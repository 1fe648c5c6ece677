"""torchvision's ResNets as backbones."""

import re
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torchvision import models

from framework.registry import BACKBONES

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

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Returns the outputs of the four stages, at strides of 4 to 32."""
        maps = []
        for name, layer in self.named_children():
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


def _constructor(variant: str) -> Callable[..., ResNet]:
    def construct(zero_init_residual: bool = False) -> ResNet:
        resnet = models.get_model(variant, zero_init_residual=zero_init_residual)
        backbone = ResNet(OrderedDict((name, getattr(resnet, name)) for name in _STAGES))
        backbone.out_channels = resnet.fc.in_features
        return backbone

    construct.__doc__ = f"torchvision's {variant}, without its pooling and its head."
    return construct


for _variant in _VARIANTS:
    BACKBONES.register(_variant, loads_weights=False)(_constructor(_variant))
