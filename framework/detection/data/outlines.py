"""Instance masks that stay polygons through the transforms, and are rasterised once, at the size of training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework import Spatial, rle

Size = tuple[int, int]
Segmentation = list[list[float]] | rle.Rle
Points = NDArray[np.float64]  # (P, 2), as x and y

_ARRAYS = ("original_sizes", "corners", "windows")


@dataclass(frozen=True, eq=False)
class Outlines(Spatial):
    """Holds masks as COCO's files have them, and where the transforms have put each one's original image.

    Attributes:
        segmentations: each object's polygons or RLE, in the pixels of its original image. It is empty for no mask.
        size: the image's (height, width) now.
        original_sizes: (N, 2), the height and width of each object's original image.
        corners: (N, 2, 2), where its top left and bottom right corners are now. A flip swaps their x.
        windows: (N, 2, 2), the top left and bottom right of the part of it that no crop has cut off.
    """

    segmentations: Sequence[Segmentation]
    size: Size
    original_sizes: NDArray[np.int64]
    corners: Points
    windows: Points

    @classmethod
    def of_image(cls, segmentations: Sequence[Segmentation], size: Size) -> Self:
        corners = np.tile(np.array([(0, 0), size[::-1]], dtype=np.float64), (len(segmentations), 1, 1))
        return cls(segmentations, size, np.tile(size, (len(segmentations), 1)), corners, corners)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the objects of images that have one size."""
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS)
        return cls([each for part in parts for each in part.segmentations], parts[0].size, *arrays)

    def select(self, rows: list[int]) -> Self:
        """Returns the masks of some objects."""
        return type(self)(
            [self.segmentations[row] for row in rows], self.size, *(getattr(self, n)[rows] for n in _ARRAYS)
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), *self.size

    def __len__(self) -> int:
        return len(self.segmentations)

    def resize(self, height: int, width: int) -> Self:
        return self._move((height, width), scale=(width / self.size[1], height / self.size[0]))

    def flip(self) -> Self:
        return self._move(self.size, scale=(-1, 1), shift=(self.size[1], 0))

    def crop(self, top: int, left: int, height: int, width: int) -> Self:
        """Cuts out a rectangle. Where that reaches beyond the image, it pads."""
        return self._move((height, width), shift=(-left, -top))

    def boxes(self) -> Tensor:
        """Returns (N, 4): the corners of each mask's pixels, or zeros where it has none."""
        return torch.tensor([rle.corners(mask) for mask in self._rles()], dtype=torch.float32).view(-1, 4)

    def bitmaps(self) -> Tensor:
        """Returns uint8 (N, H, W)."""
        bitmaps = np.zeros(self.shape, np.uint8)
        for bitmap, mask in zip(bitmaps, self._rles(), strict=True):
            # An RLE runs down the columns, so copying all of it into rows would be slow.
            left, top, right, bottom = rle.corners(mask)
            bitmap[top:bottom, left:right] = rle.decode(mask)[top:bottom, left:right]
        return torch.from_numpy(bitmaps)

    to_tensor = bitmaps

    def polygons(self) -> Tensor:
        """Returns (N, P, 3): x, y and the number of the point's polygon, from 1. Rows of zeros pad each object.

        An object whose mask is an RLE has no points.
        """
        objects = [_numbered(polygons) for polygons in self._visible]
        padded = np.zeros((len(self), max(map(len, objects), default=0), 3), np.float32)
        for rows, points in zip(padded, objects, strict=True):
            rows[: len(points)] = points
        return torch.from_numpy(padded)

    def _move(self, size: Size, scale: tuple[float, float] = (1, 1), shift: tuple[float, float] = (0, 0)) -> Self:
        windows = np.sort(self.windows * scale + shift, axis=1).clip(0, size[::-1])
        return replace(self, size=size, corners=self.corners * scale + shift, windows=windows)

    def _scale(self, row: int) -> Points:
        return (self.corners[row, 1] - self.corners[row, 0]) / self.original_sizes[row, ::-1]

    def _rles(self) -> Iterator[rle.Rle]:
        for row, segmentation in enumerate(self.segmentations):
            if isinstance(segmentation, dict):
                yield self._resample(row, segmentation | {"size": self.original_sizes[row].tolist()})
            else:
                yield rle.from_polygons([part.ravel().tolist() for part in self._visible[row]], self.size)

    @cached_property
    def _visible(self) -> list[list[Points]]:
        return [self._visible_polygons(row) for row in range(len(self))]

    def _visible_polygons(self, row: int) -> list[Points]:
        scale, origin = self._scale(row), self.corners[row, 0]
        polygons = [] if isinstance(segmentation := self.segmentations[row], dict) else segmentation
        moved = (np.reshape(part, (-1, 2)) * scale + origin for part in polygons)
        return [clipped for part in moved if len(clipped := _clip_polygon(part, self.windows[row])) >= 3]

    def _resample(self, row: int, mask: rle.Rle) -> rle.Rle:
        """Gives each pixel the value of the original's pixel under its centre."""
        shown, sources = [], []
        for axis in (0, 1):
            start, end = np.ceil(self.windows[row, :, axis] - 0.5).astype(int)
            original = (np.arange(start, end) + 0.5 - self.corners[row, 0, axis]) / self._scale(row)[axis]
            shown.append(slice(start, end))
            sources.append(original.astype(int).clip(0, self.original_sizes[row, 1 - axis] - 1))
        by_column = np.zeros(self.size[::-1], np.uint8)
        by_column[*shown] = rle.decode(mask).T[sources[0]][:, sources[1]]
        return rle.encode(by_column.T)


def with_bitmaps(target: Any) -> Any:
    """Returns a target with its masks as an (N, H, W) tensor, if they were Outlines."""
    if isinstance(target, Mapping) and isinstance(target.get("masks"), Outlines):
        return {**target, "masks": target["masks"].bitmaps()}
    return target


def _numbered(polygons: list[Points]) -> NDArray[np.float64]:
    """Returns (P, 3): the points of all the polygons, each with its polygon's number, from 1."""
    parts = (np.concatenate([part, np.full((len(part), 1), number)], 1) for number, part in enumerate(polygons, 1))
    return np.concatenate([np.empty((0, 3)), *parts])


def _clip_polygon(points: Points, window: Points) -> Points:
    """Returns the part of a polygon inside a rectangle, by Sutherland and Hodgman's method: one side at a time."""
    if not ((points < window[0]) | (points > window[1])).any():
        return points
    for corner, inward in zip(window, (1, -1), strict=True):
        for axis in (0, 1):
            depth = inward * (points[:, axis] - corner[axis])
            if (depth >= 0).all():
                continue
            following, next_depth = (np.concatenate([each[1:], each[:1]]) for each in (points, depth))
            crosses = (depth < 0) != (next_depth < 0)
            share = depth / np.where(crosses, depth - next_depth, 1)
            crossings = points + share[:, None] * (following - points)
            points = np.stack([points, crossings], 1)[np.stack([depth >= 0, crosses], 1)]
    return points
