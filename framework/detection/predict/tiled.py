"""Runs a detector that was trained on tiles over a large input, one batch of tiles at a time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from framework import ImageBatch, InverseTransform, Tile

from .postprocess import Detections, gather_rows
from .tiles import Record

Size = tuple[int, int]

_OVERLAP = 1 / 3  # the least that neighbours share, as a fraction of their side
_LONGEST = 1.5  # in tiles. A side up to this long is not cut, since two tiles would be nearly the same
_SOURCE = "_source"  # the key by which a merged record names the detection that it is most like
_RECORD_KEYS = {"boxes": "box", "scores": "score", "masks": "mask"}


class _Merging(Protocol):
    def target_to_records(self, target: Detections) -> list[Record]: ...

    def merge_tiles(self, tiles: Sequence[Tile], size: Size) -> list[Record]: ...


def needs_tiles(size: Size, tile: Sequence[int]) -> bool:
    """Tells whether an input of (height, width) is cut into tiles of `tile`, which is empty for no tiles."""
    return bool(tile) and len(_windows(size, tile)) > 1


def detect_in_tiles(
    detect: Callable[[ImageBatch], list[Detections]],
    task: _Merging,
    image: Tensor,
    inverse: InverseTransform,
    tile: Sequence[int],
    batch_size: int,
) -> Detections:
    """Returns the detections of one normalised (C, H, W) input, in its original image's pixels.

    `detect` gives a batch's detections in the pixels of that batch.
    """
    windows, found = _windows((image.shape[1], image.shape[2]), tile), []
    size = windows[0][3], windows[0][2]
    layout = torch.channels_last if image.stride(0) == 1 else torch.contiguous_format
    for start in range(0, len(windows), batch_size):
        parts = torch.stack([image[:, y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + batch_size]])
        found += detect(ImageBatch(parts.contiguous(memory_format=layout), [size] * len(parts)))
    in_image = inverse.points(torch.tensor(windows, dtype=torch.float64))
    # The probe that gave `inverse` is in float32, so the image's own edges come back slightly off.
    edges = torch.tensor([0, 0, *inverse.size[::-1]], dtype=torch.float64).expand_as(in_image)
    in_image = torch.where((in_image - edges).abs() < 0.1, edges, in_image)
    tiles = []
    for number, (window, own) in enumerate(zip(in_image.tolist(), found, strict=True)):
        records = [each | {_SOURCE: (number, row)} for row, each in enumerate(task.target_to_records(own))]
        tiles.append(Tile(tuple(window), size, 0, records))
    return _to_detections(task.merge_tiles(tiles, inverse.size), found)


def _windows(size: Size, tile: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """Returns the x1, y1, x2, y2 of tiles of one size, evenly spaced, the first and the last at the input's ends."""

    def spans(length: int, side: int) -> list[tuple[int, int]]:
        if length <= _LONGEST * side:
            return [(0, length)]
        count = math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

    pairs = itertools.product(spans(size[0], tile[0]), spans(size[1], tile[-1]))
    return [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in pairs]


def _to_detections(records: list[Record], found: list[Detections]) -> Detections:
    """Returns merged records in the form of `found`. What merging has not moved comes from each record's source."""
    merged = gather_rows(found, [record[_SOURCE] for record in records])
    for key, values in merged.items():
        name = _RECORD_KEYS.get(key, key)
        if records and name in records[0] and (isinstance(values, list) or values.is_floating_point()):
            moved = [record[name] for record in records]
            merged[key] = values.new_tensor(moved) if isinstance(values, Tensor) else moved
    return merged
