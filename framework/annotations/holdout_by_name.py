"""The hold-out of checkpoint formats 1 and 2, chosen by file name and SEED. Their runs and weights still use it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from framework.annotations.index import Index


def held_out_by_name(index: Index, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Returns an (N,) mask of the held-out images: `fraction` of each class, leaving at least one to train on.

    An image with several classes counts for its rarest. Copies of a file stay together. Damaged files are not held out.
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
    # The remainder after rounding goes first to classes with no held-out image, and last to images with no objects.
    order = np.lexsort((taken - shares, taken > 0, [stratum < 0 for stratum in members]))
    taken[order[taken[order] < counts[order] - 1][: max(spare, 0)]] += 1

    def sort_key(position: int) -> bytes:
        """Hashes the file name, so that adding images to the data moves few of the others."""
        return hashlib.blake2b(b"%d " % seed + index.files[position], digest_size=8).digest()

    groups = [sorted(group, key=sort_key) for group in members.values()]
    take = _make_take(index, usable)
    chosen = [each for group, count in zip(groups, taken, strict=True) for each in islice(filter(take, group), count)]
    chosen = chosen or list(islice(filter(take, (each for group in groups if len(group) > 1 for each in group)), 1))
    return np.isin(leaders, chosen)


def _make_take(index: Index, usable: NDArray[np.intp]) -> Callable[[int], bool]:
    """Returns a function that removes an image from training, and says whether it could.

    It cannot if the image has the last training objects of any class.
    """
    left = Counter(index.category_ids[np.isin(index.owners(), usable)].tolist())

    def take(position: int) -> bool:
        own = Counter(index.category_ids[index.rows(position)].tolist())
        if is_spare := all(left[key] > count for key, count in own.items()):
            left.subtract(own)
        return is_spare

    return take


def _strata(index: Index) -> list[int]:
    """Returns each image's rarest class, or -1 if it has no objects."""
    _, labels, counts = np.unique(index.category_ids, return_inverse=True, return_counts=True)
    strata = np.full(len(index), -1)
    commonest_first = np.lexsort((labels, -counts[labels]))
    strata[index.owners()[commonest_first]] = labels[commonest_first]
    return strata.tolist()


def _first_copies(index: Index) -> NDArray[np.intp]:
    """Returns, for each image, the position of the first image with the same signature.

    If most images are copies, as blank images are, each image is treated as unique.
    """
    _, firsts, groups = np.unique(index.signatures, return_index=True, return_inverse=True)
    return firsts[groups] if 2 * len(firsts) > len(index) else np.arange(len(index))
