"""A dataset's folder with the reader that fits it, and the splits that it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from framework.annotations.folder import DataFolder, Stamps
from framework.annotations.splits import is_role_name, matching_splits, role_of
from framework.errors import UserError, some_of
from framework.registry import Entry

# Which images of a split a dataset uses: all of them, those kept for training, or those held out for validation.
Part = Literal["whole", "kept", "held out"]

_ADVICE = "Name a file or a folder further in as --data, or give the dataset's ARGS another `split`."


@dataclass(frozen=True)
class Layout:
    """A dataset's folder with the reader that fits it.

    Attributes:
        stamps: what was read to recognise it.
        repeat: a validation split that is left out, since it repeats the training split.
        copies: for each of the reader's splits that is left out as a copy, the split that is read in its place.
        notes: what to log about the folder's other sources of labels, each with whether it is a warning.
    """

    data: DataFolder
    entry: Entry
    reader: Any
    stamps: Stamps
    repeat: str | None = None
    copies: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[tuple[str, bool], ...] = ()

    def __str__(self) -> str:
        return f"{some_of(dict.fromkeys(self.splits.values()), 3)} ({self.entry.name})"

    @property
    def is_guess(self) -> bool:
        """Whether the reader takes the data only so that it can say what is wrong with it."""
        return getattr(self.reader, "is_guess", False)

    @property
    def has_objects(self) -> bool:
        """Whether the reader gives objects, as opposed to labels for whole images."""
        return self.entry.options["task"] == "detection"

    @property
    def splits(self) -> dict[str, Path]:
        left_out = {self.repeat, *self.copies}
        return {name: source for name, source in self.reader.splits.items() if name not in left_out}

    def find(self, wanted: str) -> str | None:
        """Returns the layout's own name for the split `wanted`, or None. Unsplit data is for training."""
        wanted = self.copies.get(wanted, wanted)
        if self.is_unsplit and (wanted == "all" or is_role_name(wanted)):
            only = next(iter(self.splits))
            return only if wanted in ("all", only) or role_of(wanted) == "train" else None
        found = matching_splits(self.splits, wanted)
        if len(found) > 1:
            raise UserError(
                f"{self.data.root}: any of {self._describe(found)} could be the split {wanted!r}. {_ADVICE}"
            )
        return found[0] if found else None

    @property
    def is_unsplit(self) -> bool:
        return len(self.splits) == 1 and (bool(self.data.file) or not is_role_name(next(iter(self.splits))))

    @property
    def lacks_validation(self) -> bool:
        return self.is_unsplit or not matching_splits(self.splits, "val")

    def choose(self, wanted: str, holds_out: bool, is_fold: bool = False) -> tuple[str, Part]:
        """Returns the split to read for `wanted`, and which part of it to use.

        If there is no validation split and `holds_out` is true, training and validation each get a part of the training
        split. Without a hold-out, validation falls back to the test split, and then to the training split.
        With `is_fold`, the hold-out also takes the place of a validation split.
        """
        role = role_of(wanted) if is_role_name(wanted) else None
        lacks_validation = role in ("train", "val") and self.lacks_validation
        is_divided = holds_out and (lacks_validation or (is_fold and role in ("train", "val")))
        if is_divided and (training := self.find(wanted if role == "train" else "train")):
            return training, "kept" if role == "train" else "held out"
        fallbacks = ("test", "train") if lacks_validation and role == "val" else ()
        if found := next(filter(None, map(self.find, (wanted, *fallbacks))), None):
            return found, "whole"
        raise UserError(f"{self.data.root} has no split {wanted!r}. It has: {self._describe(self.splits)}. {_ADVICE}")

    def describe_others(self, split: str) -> str | None:
        """If `split` is the training split, returns a warning about the splits that no run uses by default."""
        training = matching_splits(self.splits, "train")
        used = {*training, *matching_splits(self.splits, "val"), "trainval"}
        others = [name for name in self.splits if name not in used and role_of(name) != "test"]
        if training != [split] or not others:
            return None
        return (
            f"{self.data.root}: {len(others)} splits are left out, unless a dataset's `split` names them: "
            f"{self._describe(others)}."
        )

    def _describe(self, names: Any) -> str:
        sources = {name: self.splits[name] for name in names}
        shown = {
            n: s.relative_to(self.data.root) if s.is_relative_to(self.data.root) else s for n, s in sources.items()
        }
        return some_of((f"{source} ({name})" for name, source in shown.items()), 10)
