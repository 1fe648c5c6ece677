"""The base class of the built-in detectors, and the feature pyramid and anchors that they share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from framework.errors import UserError
from framework.modeling.backbones.feature_maps import FeatureSelection, select_feature_maps
from framework.modeling.detectors.torchvision_names import from_torchvision
from framework.structures import ImageBatch, map_tensors

Maker = Callable[..., Any]  # builds the config's neck or head, from the shapes that the model passes by keyword
Objects = dict[str, Tensor]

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
    """Runs a backbone and a neck. It has no constructor, so a subclass can also inherit a torchvision model."""

    backbone: nn.Module
    neck: nn.Module
    _selection: FeatureSelection
    _levels: int

    def attach(self, pyramid: Pyramid) -> None:
        """Adopts the pyramid's backbone and neck. A subclass's constructor calls this."""
        self.backbone, self.neck = pyramid.backbone, pyramid.neck
        self._selection, self._levels = pyramid.selection, len(pyramid.strides)
        self.register_load_state_dict_pre_hook(_rename_weights)

    def features(self, images: ImageBatch) -> tuple[ImageList, list[Tensor]]:
        """Returns the images padded to a multiple of 32 pixels, and an (N, C, H, W) map for each level."""
        tensors = images.tensors
        bottom, right = (-side % BACKBONE_STRIDE for side in tensors.shape[-2:])
        if torch.jit.is_tracing() or bottom or right:  # a trace serves other sizes too
            tensors = functional.pad(tensors, (0, right, 0, bottom))
        maps = self.neck(self._selection.read(self.backbone, tensors))
        if not isinstance(maps, list | tuple) or len(maps) != self._levels:
            raise UserError(f"The neck {type(self.neck).__name__} has to return a list of {self._levels} maps.")
        return ImageList(tensors, images.sizes), list(maps)

    def rename_weight(self, key: str) -> str:
        return from_torchvision(key)


def _rename_weights(model: Detector, state: dict[str, Any], prefix: str, *_: object) -> None:
    own = model.state_dict().keys()
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in own]:
        state[prefix + model.rename_weight(key.removeprefix(prefix))] = state.pop(key)


class Anchors(AnchorGenerator):
    """Generates anchors in fp32. torchvision gives them the features' dtype, and bf16 rounds 1333 to 1336."""

    def set_cell_anchors(self, dtype: torch.dtype, device: torch.device) -> None:
        super().set_cell_anchors(torch.promote_types(dtype, torch.float32), device)


def in_fp32(head: nn.Module) -> nn.Module:
    """Casts the head's outputs to fp32, so that boxes are decoded precisely under autocast, and returns the head."""
    head.register_forward_hook(_outputs_in_fp32)
    return head


def _outputs_in_fp32(head: nn.Module, inputs: object, outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.float32)), outputs)
