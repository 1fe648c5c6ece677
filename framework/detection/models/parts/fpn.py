"""The feature pyramid network (FPN), which is the built-in neck."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, FeaturePyramidNetwork

from ...keys import NECKS
from .norms import NORM_LAYERS, Norm
from .sizes import check_size

Extra = Literal["pool", "pyramid", "backbone"]


@NECKS.register("fpn", check_arg=check_size)
class Fpn(FeaturePyramidNetwork):
    """A feature pyramid network.

    Levels beyond the backbone's last are pooled from the one below, or convolved from the pyramid's or the
    backbone's last map. By default one is pooled, as in Faster R-CNN, and more are convolved, as in RetinaNet.
    """

    def __init__(
        self, in_channels: list[int], levels: int, channels: int = 256, norm: Norm = "none", extra: Extra | None = None
    ) -> None:
        count = levels - len(in_channels)
        source = extra or ("pool" if count == 1 else "pyramid")
        super().__init__(
            in_channels, channels, _ExtraLevels(count, source, in_channels[-1], channels), NORM_LAYERS[norm]
        )
        self.out_channels = channels

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return list(super().forward({str(level): each for level, each in enumerate(maps)}).values())


class _ExtraLevels(ExtraFPNBlock):
    def __init__(self, count: int, source: Extra, backbone_channels: int, channels: int) -> None:
        super().__init__()
        self._source = source
        for level in range(count):
            layer: nn.Module = nn.MaxPool2d(1, stride=2)
            if source != "pool":
                layer = nn.Conv2d(
                    backbone_channels if source == "backbone" and not level else channels, channels, 3, 2, 1
                )
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.get_parameter("bias"))
            self.add_module(f"p{6 + level}", layer)

    def forward(self, pyramid: list[Tensor], maps: list[Tensor], names: list[str]) -> tuple[list[Tensor], list[str]]:
        below = maps[-1] if self._source == "backbone" else pyramid[-1]
        for name, layer in self.named_children():
            pyramid, names = [*pyramid, layer(below)], [*names, name]
            below = pyramid[-1] if self._source == "pool" else functional.relu(pyramid[-1])
        return pyramid, names
