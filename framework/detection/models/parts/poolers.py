"""The built-in RoI pooler."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...keys import ROI_POOLERS
from ...ops.boxes import box_area
from ...ops.roi_align import roi_align
from .sizes import check_size

_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4  # a region of this side is pooled at a stride of 2 ** 4


@ROI_POOLERS.register("roi_align", check_arg=check_size)
class RoiAlign(nn.Module):
    """RoIAlign, from the level of the pyramid that suits each region's size.

    A bin is the mean of `samples` × `samples` points or, with 0, of about one for each position that it covers.
    `aligned` puts a position's value at its centre. Without it, regions are read half a position too far along.
    """

    def __init__(self, strides: Sequence[int], pooled_size: int, aligned: bool = False, samples: int = 2) -> None:
        super().__init__()
        self.strides, self.side, self.aligned, self.samples = strides, pooled_size, aligned, samples
        self.uses_cpu_roi_align = False  # MODEL.CPU_KERNELS sets it

    def forward(self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        """Returns (R, C, S, S) for (R, 4) `boxes`, which are in the images that `images` (R,) numbers."""
        # On a GPU, torchvision's deterministic RoIAlign is Python that it compiles anew for new shapes.
        by_embedding_bag = (
            (self.training and self.uses_cpu_roi_align)
            if boxes.is_cpu
            else torch.are_deterministic_algorithms_enabled()
        )
        levels = self.levels_of(boxes)
        return roi_align(
            maps, self.strides, boxes, images, levels, self.side, self.samples, self.aligned, by_embedding_bag
        )

    def levels_of(self, boxes: Tensor) -> Tensor:
        """Returns the index of the map that each box is pooled from."""
        level = (_CANONICAL_LEVEL + (box_area(boxes).sqrt() / _CANONICAL_SIDE).log2() + 1e-6).floor()
        return (level - math.log2(self.strides[0])).clamp(0, len(self.strides) - 1).long()
