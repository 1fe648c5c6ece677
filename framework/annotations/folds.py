"""Divides images into the folds of a cross-validation."""

import hashlib
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes
from framework.annotations.image_groups import Group, classes_of, describe_groups, group_images
from framework.annotations.index import Index
from framework.annotations.trained_split import Split
from framework.errors import UserError

_NO_CLASS = -1


def held_out_fold(
    index: Index, hashes: Hashes, fold: int, folds: int, seed: int, earlier: Split, note: Callable[[str], object]
) -> NDArray[np.bool_]:
    """Returns whether each image is in `fold`, of `folds` that have every image once. `note` gets lines for the log.

    A group is in no fold if it has a damaged file, or an image that `earlier` has been trained on. The latter does not
    move the other groups, so a fold's weights can be fine-tuned on the same fold.
    """
    groups = group_images(index, hashes, stretches=folds)
    if line := describe_groups(index, groups):
        note(line)
    is_damaged, was_trained = np.isin(np.arange(len(index)), index.damaged), np.isin(hashes, earlier.trained)
    groups = [group for group in groups if not is_damaged[group.positions].any()]
    if len(groups) < folds:
        raise UserError(
            f"{index.source} has too few different images for {folds:,} folds: {len(groups):,}, where near copies "
            "count as one. Give fewer folds."
        )
    is_held = np.zeros(len(index), bool)
    for group in deal_groups(index, groups, folds, seed)[fold]:
        is_held[group.positions] = not was_trained[group.positions].any()
    if not is_held.any():
        raise UserError(
            f"{index.source}: the starting weights have been trained on all of fold {fold}, so it cannot be held out. "
            "Start from weights that have not seen this data."
        )
    if count := was_trained.sum():
        note(f"{index.source}: the starting weights have been trained on {count:,} images, which no fold holds out.")
    return is_held


def deal_groups(index: Index, groups: list[Group], folds: int, seed: int) -> list[list[Group]]:
    """Returns each fold's groups, so that the folds have about as many images of each class.

    The largest groups go first, and of equal ones those with rare classes. Each goes to the fold that has the fewest
    images of the group's rarest class, and of those to the smallest.
    """
    counts = [
        Counter(label for position in group.positions for label in classes_of(index, [position]) or [_NO_CLASS])
        for group in groups
    ]
    totals = Counter[int]()
    for each in counts:
        totals.update(each)
    rarest = [min((totals[label], label) for label in each) for each in counts]

    def turn(number: int) -> tuple[int, tuple[int, int], bytes]:
        group = groups[number]
        return -len(group.positions), rarest[number], hashlib.sha256(f"{seed} {group.key}".encode()).digest()

    dealt: list[list[Group]] = [[] for _ in range(folds)]
    sizes, images_with = [0] * folds, [Counter[int]() for _ in range(folds)]
    for number in sorted(range(len(groups)), key=turn):
        _, _, fold = min((images_with[each][rarest[number][1]], sizes[each], each) for each in range(folds))
        dealt[fold].append(groups[number])
        sizes[fold] += len(groups[number].positions)
        images_with[fold].update(counts[number])
    return dealt
