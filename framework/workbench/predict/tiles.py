"""Covers an image with overlapping tiles, at its own resolution and at coarser ones for the larger objects."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional

from framework.errors import UserError
from framework.tasks.commands import Tile

_OVERLAP = 0.5  # the least that neighbours share, as a fraction of their side
_MOST_TILES = 250_000  # of one image. The largest image that is read has 88,000 of 256 pixels


def plan_tiles(size: tuple[int, int], side: int) -> list[Tile]:
    """Returns the tiles of an image of (height, width), level by level. Each is reduced to at most `side` pixels."""
    check_tile_count(size, side)
    tiles: list[Tile] = []
    for level, (height, width) in enumerate(_window_sizes(size, side)):
        scale = min(side / max(height, width), 1)
        reduced = max(round(height * scale), 1), max(round(width * scale), 1)
        for top, left in itertools.product(_starts(size[0], height), _starts(size[1], width)):
            tiles.append(Tile((left, top, left + width, top + height), reduced, level))
    return tiles


def check_tile_count(size: tuple[int, int], side: int) -> None:
    """Refuses a side that gives an image of (height, width) too many tiles, and names one that does not."""
    if (count := _count_tiles(size, side)) > _MOST_TILES:
        enough = next(each for each in itertools.count(side) if _count_tiles(size, each) <= _MOST_TILES)
        raise UserError(
            f"--tile {side} would cut its {size[1]}x{size[0]} pixels into {count:,} tiles, and the limit is "
            f"{_MOST_TILES:,}. Give --tile {enough} or more: usually the side of a training image, such as 640."
        )


def cut_tile(image: Tensor, tile: Tile) -> Tensor:
    """Returns a tile's pixels from a (C, H, W) image."""
    left, top, right, bottom = tile.window
    return functional.resize_image(image.as_subclass(Tensor)[:, top:bottom, left:right], list(tile.size))


def _window_sizes(size: tuple[int, int], side: int) -> Iterator[tuple[int, int]]:
    """Yields the (height, width) of each level's tiles, which doubles until it is the image's."""
    for level in itertools.count():
        yield (window := (min(side << level, size[0]), min(side << level, size[1])))
        if window == size:
            return


def _count_tiles(size: tuple[int, int], side: int) -> int:
    return sum(math.prod(map(_count_along, size, window)) for window in _window_sizes(size, side))


def _count_along(length: int, side: int) -> int:
    return math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1


def _starts(length: int, side: int) -> list[int]:
    """Returns evenly spaced places for tiles along one axis, the first and the last at its ends."""
    return np.linspace(0, length - side, _count_along(length, side)).round().astype(int).tolist()
