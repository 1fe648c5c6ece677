"""Notices evaluation images that are copies, or near copies, of training images."""

import os
from collections.abc import Sequence

import numpy as np

from framework.annotations.content import Hashes
from framework.annotations.index import Index
from framework.annotations.near_copies import find_near_copies
from framework.annotations.sketches import Sketches, sketch_images
from framework.errors import some_of

Images = tuple[Index, Hashes]


def describe_overlap(
    training: Sequence[Hashes], validation: Index, hashes: Hashes, split: str = "validation"
) -> str | None:
    """Returns a warning of the validation images that are, byte for byte, also training images."""
    shared = np.flatnonzero(np.isin(hashes, np.concatenate([hashes[:0], *training])) & (hashes != 0)).tolist()
    if not shared:
        return None
    return (
        f"{validation.source}: {len(shared)} of the {len(validation)} {split} images are identical to training "
        f"images, so the results will be too good: {some_of(map(validation.name, shared))}."
    )


def describe_near_overlap(
    training: Sequence[Images], validation: Images, split: str = "validation", most: int | None = None
) -> str | None:
    """Returns a warning of the validation images that are near copies of training images, and not identical to any.

    Args:
        most: the number of images of each set to compare, if not all. They are picked by their hashes.
    """
    index, hashes = validation
    others = np.setdiff1d(hashes, np.concatenate([hashes[:0], *(each for _, each in training)]))
    if not (training and len(others)):
        return None
    sets = [_sketch(validation, others[:most], (split, most))]
    sets += [_sketch(each, np.unique(each[1])[:most], ("training", most)) for each in training]
    sketches, owners = np.concatenate(sets), np.repeat(np.arange(len(sets)), list(map(len, sets)))
    pairs = find_near_copies(sketches, owners, owners == 0)
    if not len(pairs):
        return None
    count, (query, copy) = np.isin(hashes, sketches["hash"][pairs[:, 0]]).sum(), pairs[0]
    examples = zip((validation, training[owners[copy] - 1]), sketches["hash"][[query, copy]], strict=True)
    first, second = (each.path(int(np.argmax(own == wanted))) for (each, own), wanted in examples)
    is_sample = most is not None and any(len(each) > most for each, _ in (validation, *training))
    return (
        f"{index.source}: {'at least ' if is_sample else ''}{count:,} of the {len(index):,} {split} images are near "
        f"copies of training images, as {first} is of {second}, so the results will be too good. Keep the frames of a "
        f"clip, and the versions of a photo, in one split.{' `check-data` compares all images.' if is_sample else ''}"
    )


def _sketch(images: Images, wanted: Hashes, name: object) -> Sketches:
    index, hashes = images
    order = np.argsort(hashes)
    positions = order[np.searchsorted(hashes, wanted, sorter=order)]
    return sketch_images(wanted, lambda row: index.path(positions[row]), (os.path.abspath(index.source), name))
