"""The base class of the built-in detectors, and the feature pyramid that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework.detection.models.feature_maps import FeatureSelection, select_feature_maps
from framework.detection.weights.torchvision_names import from_torchvision
from framework.errors import UserError
from framework.structures import ImageBatch, map_tensors

Maker = Callable[..., Any]  # builds one of the config's parts, from what the model passes by keyword

BACKBONE_STRIDE = 32


class Pyramid:
    """Builds the neck on a backbone. Together they give one map for each of `strides`, all with `channels`."""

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
    """Runs a backbone and a neck."""

    backbone: nn.Module
    neck: nn.Module
    _selection: FeatureSelection
    _levels: int

    def attach(self, pyramid: Pyramid) -> None:
        """Adopts the pyramid's backbone and neck. A subclass's constructor calls this."""
        self.backbone, self.neck = pyramid.backbone, pyramid.neck
        self._selection, self._levels = pyramid.selection, len(pyramid.strides)
        self.register_load_state_dict_pre_hook(_rename_weights)

    def features(self, images: ImageBatch) -> tuple[Tensor, list[Tensor]]:
        """Returns the images padded to a multiple of 32 pixels, and an (N, C, H, W) map for each level."""
        tensors = images.tensors
        bottom, right = (-side % BACKBONE_STRIDE for side in tensors.shape[-2:])
        if torch.jit.is_tracing() or bottom or right:  # a trace serves other sizes too
            tensors = functional.pad(tensors, (0, right, 0, bottom))
        maps = self.neck(self._selection.read(self.backbone, tensors))
        if not isinstance(maps, list | tuple) or len(maps) != self._levels:
            raise UserError(f"The neck {type(self.neck).__name__} has to return a list of {self._levels} maps.")
        return tensors, list(maps)

    def rename_weight(self, key: str) -> str:
        return from_torchvision(key)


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
