"""The built-in anchor generator."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...keys import ANCHOR_GENERATORS
from ...ops.boxes import to_device


@ANCHOR_GENERATORS.register("grid")
class AnchorGrid:
    """Anchors of each size and aspect ratio, centred on the top left corner of each position of each level.

    By default they are torchvision's: their corners are whole pixels, and a level's stride is the image's side over
    the map's, rounded down, which falls short at the top levels. With `exact` they are Detectron2's, and nothing is
    rounded. With `sizes_first`, a position's anchors are ordered by size and then by ratio, as Detectron2's are.
    """

    def __init__(
        self,
        strides: Sequence[int],
        sizes: Sequence[Sequence[float]],
        aspect_ratios: Sequence[float],
        exact: bool = False,
        sizes_first: bool = False,
    ) -> None:
        self._strides, self._is_exact = strides, exact
        self._cells = []
        for own in sizes:
            pairs = (
                itertools.product(own, aspect_ratios) if sizes_first else ((s, r) for r in aspect_ratios for s in own)
            )
            self._cells.append([self._corners(size, ratio) for size, ratio in pairs])
        self.num_anchors = len(self._cells[0])

    def __call__(self, images: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        """Returns each level's (H * W * num_anchors, 4) boxes. They are never in half precision, which rounds 1333."""
        like = images.new_empty(0, dtype=torch.promote_types(images.dtype, torch.float32))
        levels = []
        for stride, cells, each in zip(self._strides, self._cells, maps, strict=True):
            ys, xs = (
                torch.arange(count, device=like.device) * (stride if self._is_exact else side // count)
                for side, count in zip(images.shape[2:], each.shape[2:], strict=True)
            )
            rows, columns = torch.meshgrid(ys, xs, indexing="ij")
            centres = torch.stack([columns, rows, columns, rows], -1).reshape(-1, 1, 4)
            levels.append((centres.to(like.dtype) + to_device(cells, like)).reshape(-1, 4))
        return levels

    def _corners(self, size: float, ratio: float) -> list[float]:
        halves = size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2
        x, y = halves if self._is_exact else map(round, halves)
        return [-x, -y, x, y]
