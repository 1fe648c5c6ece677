"""What the built-in detectors share: a backbone under a neck, anchors, and torchvision's weight files."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from framework.errors import UserError
from framework.modeling.backbones.feature_maps import FeatureSelection, select_feature_maps
from framework.modeling.detectors.torchvision_names import our_name
from framework.structures import ImageBatch, map_tensors

Maker = Callable[..., Any]  # builds the part that the config chooses, from what the model supplies by name
Objects = dict[str, Tensor]

BACKBONE_STRIDE = 32


class Pyramid:
    """A backbone and a neck that give one map for each of `strides`, all with `channels`."""

    def __init__(self, backbone: nn.Module, make_neck: Maker, strides: Sequence[int]) -> None:
        if (
            not strides
            or strides[0] not in (2, 4, 8, 16, 32)
            or any(s != strides[0] << n for n, s in enumerate(strides))
        ):
            raise UserError(f"MODEL.ARGS.strides start at 2, 4, 8, 16 or 32 and double, unlike {list(strides)}.")
        self.backbone, self.strides = backbone, list(strides)
        self.taps = select_feature_maps(backbone, [stride for stride in strides if stride <= BACKBONE_STRIDE])
        self.neck = make_neck(in_channels=self.taps.channels, levels=len(strides))
        if not isinstance(getattr(self.neck, "out_channels", None), int):
            raise UserError(f"The neck {type(self.neck).__name__} needs `out_channels`: the width of all its maps.")
        self.channels: int = self.neck.out_channels


class Detector(nn.Module):
    """It has no constructor, so that a subclass can also be one of torchvision's models."""

    backbone: nn.Module
    neck: nn.Module
    _taps: FeatureSelection
    _levels: int

    def attach(self, pyramid: Pyramid) -> None:
        self.backbone, self.neck = pyramid.backbone, pyramid.neck
        self._taps, self._levels = pyramid.taps, len(pyramid.strides)
        self.register_load_state_dict_pre_hook(_rename_weights)

    def features(self, images: ImageBatch) -> tuple[ImageList, list[Tensor]]:
        """The images padded to a multiple of the backbone's stride, and their pyramid."""
        tensors = images.tensors
        bottom, right = (-side % BACKBONE_STRIDE for side in tensors.shape[-2:])
        if torch.jit.is_tracing() or bottom or right:  # a trace serves other sizes too
            tensors = functional.pad(tensors, (0, right, 0, bottom))
        maps = self.neck(self._taps.read(self.backbone, tensors))
        if not isinstance(maps, list | tuple) or len(maps) != self._levels:
            raise UserError(f"The neck {type(self.neck).__name__} has to return a list of {self._levels} maps.")
        return ImageList(tensors, images.sizes), list(maps)

    def rename_weight(self, key: str) -> str:
        return our_name(key)


def _rename_weights(model: Detector, state: dict[str, Any], prefix: str, *_: object) -> None:
    own = model.state_dict().keys()
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in own]:
        state[prefix + model.rename_weight(key.removeprefix(prefix))] = state.pop(key)


class Anchors(AnchorGenerator):
    """Always in fp32. torchvision gives anchors the features' type, and bf16 rounds 1333 to 1336."""

    def set_cell_anchors(self, dtype: torch.dtype, device: torch.device) -> None:
        super().set_cell_anchors(torch.promote_types(dtype, torch.float32), device)


def in_fp32(head: nn.Module) -> nn.Module:
    """`head` with outputs that boxes can be decoded from under autocast."""
    head.register_forward_hook(_outputs_in_fp32)
    return head


def _outputs_in_fp32(head: nn.Module, inputs: object, outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.float32)), outputs)
