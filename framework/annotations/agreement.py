"""Tells whether two sources of labels agree: in their images' classes, and in their boxes to a pixel."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from framework.annotations.boxes import to_corners
from framework.annotations.builder import Wanted
from framework.annotations.content import image_hashes
from framework.annotations.index import Index
from framework.annotations.layout import Layout
from framework.annotations.reading import read_split
from framework.annotations.splits import role_of

_TOLERANCE = 1.001  # pixels: formats round differently, and Pascal VOC counts from 1


def read_quietly(layout: Layout, split: str) -> Index | None:
    """Returns a split's index, or None if it has errors. Those are reported when a dataset reads it."""
    index, findings = read_split(layout, split, Wanted(shapes=layout.has_objects))
    return None if findings.error_count else index


def layouts_agree(first: Layout, second: Layout) -> bool:
    """Returns whether both have the same splits, with the same labels."""
    ours, theirs = _splits_by_role(first), _splits_by_role(second)
    return ours.keys() == theirs.keys() and all(
        indexes_agree(read_quietly(first, ours[role]), read_quietly(second, theirs[role])) for role in ours
    )


def indexes_agree(first: Index | None, second: Index | None) -> bool:
    """Compares the objects of images with the same content. Some formats cannot list an image that has none."""
    if first is None or second is None or len(first.category_ids) != len(second.category_ids):
        return False
    if not len(first.category_ids):
        return np.array_equal(np.unique(image_hashes(first)), np.unique(image_hashes(second)))
    ours, theirs = _boxes_by_image_and_class(first), _boxes_by_image_and_class(second)
    return ours.keys() == theirs.keys() and all(_boxes_agree(ours[key], theirs[key]) for key in ours)


def _splits_by_role(layout: Layout) -> dict[str, str]:
    if layout.is_unsplit:
        return {"train": next(iter(layout.splits))}
    roles = {role_of(name) or name: name for name in layout.splits}
    return roles if len(roles) == len(layout.splits) else {name: name for name in layout.splits}


def _boxes_by_image_and_class(index: Index) -> dict[tuple[int, str], NDArray[np.float64]]:
    """Returns (M, 4) corners, clipped as for training. Those of labels for whole images are zeros."""
    owners, rows = index.owners(), defaultdict(list)
    corners = np.zeros((len(owners), 4))
    if index.shapes:
        corners = to_corners(index.shapes.boxes).clip(0, np.tile(index.sizes[owners, ::-1], 2))
    pairs = zip(image_hashes(index)[owners].tolist(), index.category_ids.tolist(), strict=True)
    for row, (image, category) in enumerate(pairs):
        rows[image, index.categories[category]].append(row)
    return {key: corners[each] for key, each in rows.items()}


def _boxes_agree(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    """Returns whether both have as many boxes, and each box has one of the others within a pixel."""
    return len(first) == len(second) and _has_partners(first, second) and _has_partners(second, first)


def _has_partners(boxes: NDArray[np.float64], others: NDArray[np.float64]) -> bool:
    if np.abs(boxes - others).max() <= _TOLERANCE:  # they are in the same order
        return True
    others = others[others[:, 0].argsort()]
    starts, ends = (np.searchsorted(others[:, 0], boxes[:, 0] + shift) for shift in (-_TOLERANCE, _TOLERANCE))
    return all(
        (np.abs(others[start:end] - box).max(1) <= _TOLERANCE).any()
        for box, start, end in zip(boxes, starts, ends, strict=True)
    )
