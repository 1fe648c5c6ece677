"""The base class of the built-in detectors, and the feature pyramid that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import ImageBatch, UserError, map_tensors

from ..weights.torchvision_names import from_torchvision
from .feature_maps import FeatureSelection, select_feature_maps
from .parts.ground_truth import GroundTruth, Objects

Maker = Callable[..., Any]  # builds one of the config's parts, from what the model passes by keyword

BACKBONE_STRIDE = 32


class Pyramid:
    """Builds the neck on a backbone. Together they give one map for each of `strides`, all with `channels`.

    `make_neck` is the constructor of MODEL.NECK, which a registered model gets by having a parameter of that name.
    """

    def __init__(self, backbone: nn.Module, make_neck: Maker, strides: Sequence[int]) -> None:
        if (
            not strides
            or strides[0] not in (2, 4, 8, 16, 32)
            or any(s != strides[0] << n for n, s in enumerate(strides))
        ):
            raise UserError(f"MODEL.ARGS.strides start at 2, 4, 8, 16 or 32 and double, unlike {list(strides)}.")
        self.backbone, self.strides = backbone, list(strides)
        self.selection = select_feature_maps(backbone, [stride for stride in strides if stride <= BACKBONE_STRIDE])
        self.neck = make_neck(in_channels=self.selection.channels, levels=len(strides))
        if not isinstance(getattr(self.neck, "out_channels", None), int):
            raise UserError(f"The neck {type(self.neck).__name__} needs `out_channels`: the width of all its maps.")
        self.channels: int = self.neck.out_channels


class Detector(nn.Module):
    """The base class of a detector on a feature pyramid. A subclass calls `attach`, and has `losses` and `detect`.

    Attributes:
        strides: the stride of each of the pyramid's maps, the finest first.
        channels: the width of all those maps.
        allows_static_shapes: MODEL.STATIC_SHAPES may follow MODEL.COMPILE. Each subclass has to set it again.
    """

    allows_static_shapes = False
    backbone: nn.Module
    neck: nn.Module
    strides: list[int]
    channels: int
    _selection: FeatureSelection

    def attach(self, pyramid: Pyramid) -> None:
        """Adopts the pyramid's backbone and neck. A subclass's constructor calls this."""
        self.backbone, self.neck = pyramid.backbone, pyramid.neck
        self._selection, self.strides, self.channels = pyramid.selection, pyramid.strides, pyramid.channels
        self.register_load_state_dict_pre_hook(_rename_weights)

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None, *, return_maps: bool = False) -> Any:
        """Returns a dict of losses in training, and otherwise a dict of detections for each image.

        With `return_maps` it returns a pair: that, and the pyramid's maps as `features` gives them.
        """
        padded, maps = self.features(images)
        images = ImageBatch(padded, images.sizes)
        outputs: Objects | list[Objects]
        if self.training and targets is not None:
            outputs = self.losses(images, maps, self.ground_truth(targets))
        else:
            outputs = self.detect(images, maps)
        return (outputs, maps) if return_maps else outputs

    def features(self, images: ImageBatch) -> tuple[Tensor, list[Tensor]]:
        """Returns the images padded to a multiple of 32 pixels, and an (N, C, H, W) map for each level."""
        tensors = images.tensors
        bottom, right = (-side % BACKBONE_STRIDE for side in tensors.shape[-2:])
        if torch.jit.is_tracing() or bottom or right:  # a trace serves other sizes too
            tensors = functional.pad(tensors, (0, right, 0, bottom))
        maps = self.neck(self._selection.read(self.backbone, tensors))
        if not isinstance(maps, list | tuple) or len(maps) != len(self.strides):
            raise UserError(f"The neck {type(self.neck).__name__} has to return a list of {len(self.strides)} maps.")
        if self.training:
            self._check_strides(tensors, maps)
        return tensors, list(maps)

    def ground_truth(self, targets: list[Objects]) -> GroundTruth:
        """Returns the targets as `losses` gets them. A subclass may put boxes of another width in their place."""
        return GroundTruth(targets)

    def losses(self, images: ImageBatch, maps: list[Tensor], truth: GroundTruth) -> Objects:
        """Returns the named losses, each a single number. `images` and `maps` are as `features` gives them."""
        raise NotImplementedError

    def detect(self, images: ImageBatch, maps: list[Tensor]) -> list[Objects]:
        """Returns each image's `boxes` (D, 4), `scores` (D,) and `labels` (D,), and any further fields."""
        raise NotImplementedError

    def _check_strides(self, images: Tensor, maps: Sequence[Tensor]) -> None:
        """Refuses maps of other strides than those that the anchors and the poolers were made for."""
        for level, (stride, each) in enumerate(zip(self.strides, maps, strict=True)):
            pairs = zip(images.shape[-2:], each.shape[-2:], strict=True)
            if not all(_has_stride(side, count, stride) for side, count in pairs):
                shown = ", ".join(f"{own.shape[-1]}x{own.shape[-2]}" for own in maps)
                raise UserError(
                    f"The neck {type(self.neck).__name__} gives maps of {shown} positions for images of "
                    f"{images.shape[-1]}x{images.shape[-2]} pixels, so its map {level} does not have the stride "
                    f"{stride}. It has to return one map for each of MODEL.ARGS.strides, {self.strides}, in that order."
                )

    def rename_weight(self, key: str) -> str:
        return from_torchvision(key)


def _has_stride(side: int, count: int, stride: int) -> bool:
    """Tells whether `count` positions span `side` pixels. Rounding, or a layer with no padding, may lose a few."""
    return abs(count * stride - side) < max(stride, side / 4)


def _rename_weights(model: Detector, state: dict[str, Any], prefix: str, *_: object) -> None:
    own = model.state_dict().keys()
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in own]:
        state[prefix + model.rename_weight(key.removeprefix(prefix))] = state.pop(key)


def in_fp32(head: nn.Module) -> nn.Module:
    """Casts the head's outputs to fp32, so that boxes are decoded precisely under autocast, and returns the head."""
    head.register_forward_hook(_outputs_in_fp32)
    return head


def is_hooked(layers: Iterable[nn.Module]) -> bool:
    """Tells whether a hook, other than `in_fp32`'s, would be missed if these layers were not called."""
    hooks = (hook for layer in layers for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()))
    return any(hook is not _outputs_in_fp32 for hook in hooks)


def to_fp32(outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.float32)), outputs)


def _outputs_in_fp32(head: nn.Module, inputs: object, outputs: Any) -> Any:
    return to_fp32(outputs)
