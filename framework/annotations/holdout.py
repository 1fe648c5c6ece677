"""Setting images aside for validation, and noticing those that are on both sides."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes
from framework.annotations.holdout_by_name import held_out_by_name
from framework.annotations.image_groups import Group, classes_of, describe_groups, group_copies, group_images
from framework.annotations.index import Index
from framework.annotations.layout import Layout
from framework.annotations.splits import role_of
from framework.annotations.trained_split import Split
from framework.errors import UserError, some_of


def held_out(
    index: Index, hashes: Hashes, fraction: float, seed: int, earlier: Split, note: Callable[[str], object]
) -> NDArray[np.bool_]:
    """Returns whether each image is held out. `note` gets a line on any near copies.

    An image stays on the side that `earlier` has it on, and else goes with its group, by a hash of the group's key and
    the seed. A damaged file stays in. Then every class gets a group on each side, if it has two.
    """
    if earlier.by_name:
        return held_out_by_name(index, *earlier.by_name)
    groups = group_copies(index, hashes)
    must_train, was_held = _fixed_sides(index, hashes, groups, earlier)
    if not (earlier.is_before_format_7 or (must_train | was_held).all()):
        groups = group_images(index, hashes, stretches=max(2, round(1 / max(min(fraction, 1 - fraction), 0.01))))
        if line := describe_groups(index, groups):
            note(line)
        groups = [part for group in groups for part in _divide(group, must_train, was_held)]
    draws = {
        each.key: int.from_bytes(hashlib.sha256(f"{seed} {each.key}".encode()).digest()[:8]) / 2**64 for each in groups
    }
    groups.sort(key=lambda group: draws[group.key])
    free = [group for group in groups if not must_train[group.positions].any()]
    held = {
        each.key for each in free if was_held[each.positions].any() or (draws[each.key] < fraction and not each.is_clip)
    }
    held |= _pick_clips(groups, free, held, fraction)
    _cover_classes(index, groups, free, held)
    if not held:
        cause = "too few different images of any class to hold one out (near copies count as one)"
        cause = "the weights have been trained on its images" if earlier.has_seen(hashes) else cause
        raise UserError(
            f"{index.source} has no validation split, and {cause}. "
            "To train on them all with no evaluation, set DATASETS.TEST []."
        )
    return np.isin(
        np.arange(len(index)), [position for each in free if each.key in held for position in each.positions]
    )


def _fixed_sides(
    index: Index, hashes: Hashes, copies: list[Group], earlier: Split
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns whether each image must be trained on, and whether it must be held out. Its copies share that."""
    must_train, was_held = np.isin(hashes, earlier.trained), np.isin(hashes, earlier.held_out)
    must_train[index.damaged] = True
    for positions in (group.positions for group in copies if len(group.positions) > 1):
        must_train[positions], was_held[positions] = must_train[positions].any(), was_held[positions].any()
    return must_train, was_held & ~must_train


def _divide(group: Group, must_train: NDArray[np.bool_], was_held: NDArray[np.bool_]) -> list[Group]:
    """Divides near copies that an earlier split has on both sides. The new ones go with those that are trained on."""
    positions = np.array(group.positions)
    if group.photos == 1 or not (must_train[positions].any() and was_held[positions].any()):
        return [group]
    kept, held = (positions[was_held[positions] == side].tolist() for side in (False, True))
    return [replace(group, positions=kept), replace(group, key=f"{group.key} held out", positions=held)]


def _pick_clips(groups: list[Group], free: list[Group], held: set[str], fraction: float) -> set[str]:
    """Returns the clips, and each long clip's stretches, that bring the held-out frames nearest to `fraction`.

    Clips are too few and too large to be left to chance one by one.
    """
    lacking: defaultdict[str, float] = defaultdict(float)
    for clip in (group for group in groups if group.is_clip):
        lacking[clip.stretch_of] += len(clip.positions) * (fraction - (clip.key in held))
    picked = set()
    for clip in (group for group in free if group.is_clip and group.key not in held):
        if len(clip.positions) < 2 * lacking[clip.stretch_of]:
            picked.add(clip.key)
            lacking[clip.stretch_of] -= len(clip.positions)
    return picked


def _cover_classes(index: Index, groups: list[Group], free: list[Group], held: set[str]) -> None:
    """Moves `free` groups out of `held` and into it, so that each class is trained on and, if it can be, validated."""
    classes = {group.key: classes_of(index, group.positions) for group in groups}
    in_training = Counter(label for key in classes.keys() - held for label in classes[key])
    for key in (group.key for group in reversed(free)):
        if key in held and not all(map(in_training.get, classes[key])):
            held.remove(key)
            in_training.update(classes[key])
    validated = {label for key in held for label in classes[key]}
    for key in (group.key for group in free):
        if not classes[key] <= validated and all(in_training[label] > 1 for label in classes[key]):
            held.add(key)
            validated |= classes[key]
            in_training.subtract(classes[key])


def describe_holdout(layout: Layout, held: int, total: int, is_kept: bool = False) -> str:
    other = " To evaluate on its test split instead, set DATASETS.HOLDOUT 0." if layout.find("test") else ""
    # Numbered files are one image's labels.
    files = (each for each in layout.data.files(".txt", ".json", ".csv", ".tsv") if not re.search(r"\d", each.stem))
    if unread := [each for each in files if role_of(each.stem) == "val" and each not in layout.reader.splits.values()]:
        other += f" These are no split in the layout {layout.entry.name}, and are not read: {some_of(unread, 3)}."
    path = layout.data.file or layout.data.root
    if layout.repeat:
        other = f" Its split `{layout.repeat}` has the same images as the training split, and is not used.{other}"
    return (
        f"{path} has no validation split, so {held:,} of its {total:,} training images are held out for that, "
        f"{'as for its weights' if is_kept else 'by DATASETS.HOLDOUT and DATASETS.HOLDOUT_SEED'}.{other}"
    )
