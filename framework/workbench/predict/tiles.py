"""Covers an image with overlapping tiles, at its own resolution and at coarser ones for the larger objects."""

import itertools
import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional

from framework.tasks.commands import Tile

_OVERLAP = 0.5  # the least that neighbours share, as a fraction of their side


def plan_tiles(size: tuple[int, int], side: int) -> list[Tile]:
    """Returns the tiles of an image of (height, width), level by level. Each is reduced to at most `side` pixels."""
    tiles: list[Tile] = []
    for level in itertools.count():
        height, width = (min(side << level, length) for length in size)
        scale = min(side / max(height, width), 1)
        reduced = max(round(height * scale), 1), max(round(width * scale), 1)
        for top, left in itertools.product(_starts(size[0], height), _starts(size[1], width)):
            tiles.append(Tile((left, top, left + width, top + height), reduced, level))
        if (height, width) == size:
            break
    return tiles


def cut_tile(image: Tensor, tile: Tile) -> Tensor:
    """Returns a tile's pixels from a (C, H, W) image."""
    left, top, right, bottom = tile.window
    return functional.resize_image(image.as_subclass(Tensor)[:, top:bottom, left:right], list(tile.size))


def _starts(length: int, side: int) -> list[int]:
    """Returns evenly spaced places for tiles along one axis, the first and the last at its ends."""
    count = math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1
    return np.linspace(0, length - side, count).round().astype(int).tolist()
