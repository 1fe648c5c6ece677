"""Takes feature maps of given strides from any backbone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import UserError

_PROBE_SIZE = (128, 192)


@dataclass(frozen=True)
class FeatureSelection:
    """Records, for each of `strides`, the index of the backbone's map to use and that map's channels."""

    strides: list[int]
    indices: list[int]
    channels: list[int]

    def read(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        """Runs the backbone, and returns an (N, C, H / stride, W / stride) map for each stride.

        A map of another stride, as all of a plain ViT's are, is resized.
        """
        maps = _feature_maps(backbone, images)
        sizes = [(images.shape[-2] // stride, images.shape[-1] // stride) for stride in self.strides]
        return [
            maps[index]
            if maps[index].shape[-2:] == size
            else functional.interpolate(maps[index], size, mode="bilinear")
            for index, size in zip(self.indices, sizes, strict=True)
        ]


def select_feature_maps(backbone: nn.Module, strides: Sequence[int]) -> FeatureSelection:
    """Runs the backbone once, to find the last map that is nearest to each stride.

    Parameters that none of those maps depends on are frozen, or several processes would wait for their gradients.
    """
    first_layer = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    backbone.eval()
    with torch.enable_grad():
        try:
            maps = _feature_maps(backbone, torch.zeros(1, getattr(first_layer, "in_channels", 0) or 3, *_PROBE_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"MODEL.BACKBONE: a detector's backbone has to take images of any size, and this one fails: {error} "
                "timm's ViTs need `dynamic_img_size: true` in ARGS, and its Swins `strict_img_size: false`."
            ) from None
        found = [math.log2(_PROBE_SIZE[0] / each.shape[-2]) for each in maps]
        places = range(len(maps) - 1, -1, -1)
        indices = [min(places, key=lambda place: abs(found[place] - math.log2(stride))) for stride in strides]
        _freeze_unused(backbone, torch.stack([maps[index].sum() for index in indices]).sum())
    backbone.train()
    return FeatureSelection(list(strides), indices, [maps[index].shape[1] for index in indices])


def _feature_maps(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    output = getattr(backbone, "feature_maps", backbone)(images)
    maps = [output] if isinstance(output, Tensor) else list(output.values() if isinstance(output, Mapping) else output)
    if not maps or any(each.ndim != 4 for each in maps):
        raise UserError(
            f"MODEL.BACKBONE: a detector needs (N, C, H, W) maps from its backbone's `feature_maps` or `forward`, but "
            f"{type(backbone).__name__} gives {[tuple(each.shape) for each in maps]}."
        )
    return maps


def _freeze_unused(backbone: nn.Module, output: Tensor) -> None:
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    gradients = (
        torch.autograd.grad(output, weights, allow_unused=True) if output.requires_grad else [None] * len(weights)
    )
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(gradient is not None)
