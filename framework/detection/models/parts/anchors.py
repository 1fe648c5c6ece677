"""The built-in anchor generator."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...keys import ANCHOR_GENERATORS
from ...ops.boxes import to_device

_SIZES_KEPT = 16  # an R-CNN's anchors take 4 MB for an image of 800 × 1344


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
        cells = []
        for own in sizes:
            pairs = (
                itertools.product(own, aspect_ratios) if sizes_first else ((s, r) for r in aspect_ratios for s in own)
            )
            cells.append(tuple(self._corners(size, ratio) for size, ratio in pairs))
        self._cells, self.num_anchors = tuple(cells), len(cells[0])

    def __call__(self, images: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        """Returns each level's (H * W * num_anchors, 4) boxes. They are never in half precision, which rounds 1333."""
        dtype, shapes = torch.promote_types(images.dtype, torch.float32), tuple(each.shape[2:] for each in maps)
        # Training repeats its sizes. A compiled graph works each anchor out where it is used, and stores none.
        is_kept = torch.is_grad_enabled() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        make = _kept_levels if is_kept else _levels
        return list(
            make(tuple(self._strides), self._cells, self._is_exact, images.shape[2:], shapes, dtype, images.device)
        )

    def _corners(self, size: float, ratio: float) -> tuple[float, ...]:
        halves = size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2
        x, y = halves if self._is_exact else map(round, halves)
        return -x, -y, x, y


def _levels(
    strides: Sequence[int],
    cells: Sequence[Sequence[Sequence[float]]],
    is_exact: bool,
    size: Sequence[int],
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """Returns each level's anchors, for images of `size` and maps of `shapes`. `cells` are a level's around (0, 0)."""
    levels = []
    for stride, own, shape in zip(strides, cells, shapes, strict=True):
        ys, xs = (
            torch.arange(count, device=device) * (stride if is_exact else side // count)
            for side, count in zip(size, shape, strict=True)
        )
        rows, columns = torch.meshgrid(ys, xs, indexing="ij")
        centres = torch.stack([columns, rows, columns, rows], -1).reshape(-1, 1, 4).to(dtype)
        levels.append((centres + to_device(own, centres)).reshape(-1, 4))
    return levels


_kept_levels = functools.lru_cache(_SIZES_KEPT)(_levels)
