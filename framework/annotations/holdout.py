"""Setting images aside for validation, and noticing those that are on both sides."""

import filecmp
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from framework.annotations.index import Index
from framework.annotations.layouts import Layout
from framework.annotations.splits import role_of
from framework.errors import UserError, some_of

_MOST_COMPARED = 8  # of the training files that start as a validation file does


def held_out(index: Index, fraction: float, seed: int) -> NDArray[np.bool_]:
    """For each image. That fraction of each class, and at least one image. Every class keeps one for training.

    An image with several classes counts for its rarest. Copies of a file stay together, and a damaged file stays in.
    """
    strata, leaders = _strata(index), _first_copies(index)
    members = defaultdict(list)
    usable = np.setdiff1d(np.unique(leaders), index.damaged)
    for position in usable.tolist():
        members[strata[position]].append(position)
    counts = np.array([len(each) for each in members.values()], dtype=np.int64)
    shares = counts * fraction
    taken = np.minimum(shares.astype(np.int64), counts - 1)
    spare = max(1, round(shares.sum())) - taken.sum()
    # What rounding leaves goes first to classes that have none yet, and last to images with no objects.
    order = np.lexsort((taken - shares, taken > 0, [stratum < 0 for stratum in members]))
    taken[order[taken[order] < counts[order] - 1][: max(spare, 0)]] += 1

    def draw(position: int) -> bytes:
        """By its name, so that adding images to the data moves few of the others."""
        return hashlib.blake2b(b"%d " % seed + index.files[position], digest_size=8).digest()

    groups = [sorted(group, key=draw) for group in members.values()]
    take = _taker(index, usable)
    chosen = [each for group, count in zip(groups, taken, strict=True) for each in islice(filter(take, group), count)]
    chosen = chosen or list(islice(filter(take, (each for group in groups if len(group) > 1 for each in group)), 1))
    if not chosen:
        raise UserError(
            f"{index.source} has no validation split, and too few images of any class to hold one out. "
            "To train on them all with no evaluation, set DATASETS.TEST []."
        )
    return np.isin(leaders, chosen)


def _taker(index: Index, usable: NDArray[np.intp]) -> Callable[[int], bool]:
    """Takes an image out of those for training, unless it has the last objects of any class, its rarest or not."""
    left = Counter(index.category_ids[np.isin(index.owners(), usable)].tolist())

    def take(position: int) -> bool:
        own = Counter(index.category_ids[index.rows(position)].tolist())
        if is_spare := all(left[key] > count for key, count in own.items()):
            left.subtract(own)
        return is_spare

    return take


def _strata(index: Index) -> list[int]:
    """For each image, its rarest class, or -1."""
    _, labels, counts = np.unique(index.category_ids, return_inverse=True, return_counts=True)
    strata = np.full(len(index), -1)
    commonest_first = np.lexsort((labels, -counts[labels]))
    strata[index.owners()[commonest_first]] = labels[commonest_first]
    return strata.tolist()


def _first_copies(index: Index) -> NDArray[np.intp]:
    """For each image, the first with its signature. Where most are copies, as blank images are, each is its own."""
    _, firsts, groups = np.unique(index.signatures, return_index=True, return_inverse=True)
    return firsts[groups] if 2 * len(firsts) > len(index) else np.arange(len(index))


def describe_holdout(layout: Layout, held: int, total: int) -> str:
    other = " To evaluate on its test split instead, set DATASETS.HOLDOUT 0." if layout.find("test") else ""
    # Numbered files are one image's labels.
    files = (each for each in layout.data.files(".txt", ".json", ".csv", ".tsv") if not re.search(r"\d", each.stem))
    if unread := [each for each in files if role_of(each.stem) == "val" and each not in layout.splits.values()]:
        other += f" These are no split in the layout {layout.entry.name}, and are not read: {some_of(unread, 3)}."
    path = layout.data.file or layout.data.root
    return (
        f"{path} has no validation split, so {held:,} of its {total:,} training images are held out for that, by "
        f"DATASETS.HOLDOUT and SEED.{other}"
    )


def describe_overlap(training: Sequence[Index], validation: Index) -> str | None:
    """A warning of the validation images that are, byte for byte, also training images."""
    shared = set()
    for index in training:
        alike = defaultdict(list)
        is_alike = np.isin(index.signatures, validation.signatures) & (index.signatures > 0)
        for position in np.flatnonzero(is_alike).tolist():
            alike[index.signatures[position]].append(index.path(position))
        for position in np.flatnonzero(np.isin(validation.signatures, index.signatures[is_alike])).tolist():
            path, others = validation.path(position), alike[validation.signatures[position]]
            if path in others or any(filecmp.cmp(path, other, shallow=False) for other in others[:_MOST_COMPARED]):
                shared.add(position)
    if not shared:
        return None
    return (
        f"{validation.source}: {len(shared)} of the {len(validation)} validation images are identical to training "
        f"images, so the results will be too good: {some_of(map(validation.name, sorted(shared)))}."
    )
