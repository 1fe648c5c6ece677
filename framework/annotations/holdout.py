"""Setting images aside for validation, and noticing those that are on both sides."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes
from framework.annotations.holdout_by_name import held_out_by_name
from framework.annotations.index import Index
from framework.annotations.layout import Layout
from framework.annotations.splits import role_of
from framework.errors import UserError, some_of

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")


def _no_hashes() -> Hashes:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Split:
    """The images that weights have been trained on and validated on, of data that has no validation split.

    Attributes:
        trained, held_out: the hashes of their content.
        by_name: in their place for formats 1 and 2, the fraction and the seed by which the run drew its hold-out.
        is_before_format_7: the run began before format 7, and keeps the rules that its split was drawn by.
        is_evaluated: the weights are only being scored, so data that they have not seen is scored whole.
    """

    trained: Hashes = field(default_factory=_no_hashes)
    held_out: Hashes = field(default_factory=_no_hashes)
    by_name: tuple[float, int] | None = None
    is_before_format_7: bool = False
    is_evaluated: bool = False

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Split":
        trained, held = (np.frombuffer(bytes.fromhex(stored.get(side, "")), "<i8") for side in ("trained", "held_out"))
        return cls(trained, held, stored.get("by_name"), stored.get("is_before_format_7", False))

    def stored(self) -> dict[str, Any]:
        """Returns it as plain values, without those that are empty."""
        sides = {side: getattr(self, side).astype("<i8").tobytes().hex() for side in ("trained", "held_out")}
        rules = {"by_name": self.by_name, "is_before_format_7": self.is_before_format_7}
        return {key: value for key, value in (sides | rules).items() if value}

    def __or__(self, other: "Split") -> "Split":
        trained = np.union1d(self.trained, other.trained)
        held = np.setdiff1d(np.union1d(self.held_out, other.held_out), trained)
        return Split(trained, held, is_before_format_7=self.is_before_format_7 or other.is_before_format_7)

    def has_seen(self, hashes: Hashes) -> bool:
        return self.by_name is not None or bool(np.isin(hashes, self.trained).any())


def held_out(index: Index, hashes: Hashes, fraction: float, seed: int, earlier: Split) -> NDArray[np.bool_]:
    """Returns whether each image is held out.

    An image stays on the side that `earlier` has it on, and else goes by a hash of its content and the seed. Copies
    stay together, and a damaged file stays in. Then every class gets an image on each side, if it has two.
    """
    if earlier.by_name:
        return held_out_by_name(index, *earlier.by_name)
    groups = _groups_of_copies(index, hashes)
    draws = {key: int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8]) / 2**64 for key in groups}
    must_train = np.isin(hashes, earlier.trained)
    must_train[index.damaged] = True
    was_held, classes = np.isin(hashes, earlier.held_out), {}
    for key in sorted((key for key, members in groups.items() if not must_train[members].any()), key=draws.__getitem__):
        classes[key] = _classes_of(index, groups[key])
    held = {key for key in classes if draws[key] < fraction or was_held[groups[key]].any()}

    in_training = Counter(label for key in groups.keys() - held for label in _classes_of(index, groups[key]))
    for key in reversed(classes):
        if key in held and not all(map(in_training.get, classes[key])):
            held.remove(key)
            in_training.update(classes[key])
    validated = {label for key in held for label in classes[key]}
    for key, labels in classes.items():
        if not labels <= validated and all(in_training[label] > 1 for label in labels):
            held.add(key)
            validated |= labels
            in_training.subtract(labels)
    if not held:
        cause = "too few different images of any class to hold one out"
        cause = "the weights have been trained on its images" if earlier.has_seen(hashes) else cause
        raise UserError(
            f"{index.source} has no validation split, and {cause}. "
            "To train on them all with no evaluation, set DATASETS.TEST []."
        )
    return np.isin(np.arange(len(index)), [position for key in held for position in groups[key]])


def _classes_of(index: Index, positions: list[int]) -> set[int]:
    return {label for position in positions for label in index.category_ids[index.rows(position)].tolist()}


def _groups_of_copies(index: Index, hashes: Hashes) -> dict[str, list[int]]:
    """Returns the positions of each photo's copies: equal files, and those that Roboflow has made from one photo.

    The key is that photo's name, which every export keeps, or else the content's hash.
    """
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    keys = [f"sha256 {each}" for each in hashes.tolist()]
    for position, key in enumerate(keys):
        if copy := _ROBOFLOW_COPY.fullmatch(os.path.basename(index.name(position))):
            first, *others = sorted({root(f"name {copy[1]!a}"), root(key)})
            parents |= dict.fromkeys(others, first)
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[root(key)].append(position)
    return groups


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


def describe_overlap(
    training: Sequence[Hashes], validation: Index, hashes: Hashes, split: str = "validation"
) -> str | None:
    """Returns a warning of the validation images that are, byte for byte, also training images."""
    shared = np.flatnonzero(np.isin(hashes, np.concatenate([_no_hashes(), *training])) & (hashes != 0)).tolist()
    if not shared:
        return None
    return (
        f"{validation.source}: {len(shared)} of the {len(validation)} {split} images are identical to training "
        f"images, so the results will be too good: {some_of(map(validation.name, shared))}."
    )
