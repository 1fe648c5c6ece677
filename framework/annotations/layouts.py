"""Recognises a dataset's layout by trying each registered reader, and finds the splits in it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from framework.annotations.folder import DataFolder, Stamps
from framework.annotations.splits import is_role_name, matching_splits, role_of
from framework.errors import UserError, some_of, suggest
from framework.registry import READERS, Entry

# Which images of a split a dataset uses: all of them, those kept for training, or those held out for validation.
Part = Literal["whole", "kept", "held out"]


class NoLayout(UserError):
    """Raised when no reader fits the data."""


@dataclass(frozen=True)
class Layout:
    """A dataset's folder with the reader that fits it.

    `stamps` covers what was read to recognise it. `repeat` names a split that is left out, since it repeats another.
    """

    data: DataFolder
    entry: Entry
    reader: Any
    stamps: Stamps
    repeat: str | None = None

    @property
    def has_objects(self) -> bool:
        """Whether the reader gives objects, as opposed to labels for whole images."""
        return self.entry.options["task"] == "detection"

    @property
    def splits(self) -> dict[str, Path]:
        return {name: source for name, source in self.reader.splits.items() if name != self.repeat}

    def find(self, wanted: str) -> str | None:
        """Returns the layout's own name for the split `wanted`, or None. Unsplit data is for training."""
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

    def choose(self, wanted: str, holds_out: bool) -> tuple[str, Part]:
        """Returns the split to read for `wanted`, and which part of it to use.

        If there is no validation split and `holds_out` is true, training and validation each get a part of the training
        split. Without a hold-out, validation falls back to the test split, and then to the training split.
        """
        role = role_of(wanted) if is_role_name(wanted) else None
        lacks_validation = role in ("train", "val") and self.lacks_validation
        if lacks_validation and holds_out and (training := self.find(wanted if role == "train" else "train")):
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


_READER_TASKS = ("detection", "classification")
_UNSUPPORTED_FILES = {
    (".tfrecord", ".record", ".tfrec"): "a TFRecord file, which is not read. Export the data as COCO JSON instead",
    (".ndjson",): "Labelbox's or Ultralytics' NDJSON, which is not read. Export the data as COCO JSON instead",
    (".arrow",): "what `save_to_disk` writes, which is not read. Export the data with `to_parquet` instead",
    (".parquet",): "parquet. That needs pip install 'visionrig[parquet]', a column of images, and `label` or `objects`",
    (".tar", ".tar.gz", ".tgz", ".zip"): "an archive, and no shard with each image beside its .cls or .json. Unpack it",
}
_ADVICE = "Name a file or a folder further in as --data, or give the dataset's ARGS another `split`."


def recognise(path: Path, task: str | None = None, name: str = "") -> Layout:
    """Returns the one layout that fits `path`, or raises a UserError that says what was found.

    Args:
        task: the readers to try first, "classification" or "detection". The default is "detection".
        name: the only reader to try, if the user has named one. Its `objection` is then ignored.
    """
    data, entries = DataFolder(path), READERS.entries()
    if name and name not in entries:
        raise UserError(f"No reader is registered as {name!r}. {suggest(name, entries)}")
    entries = {name: entries[name]} if name else entries
    for entry in entries.values():
        if entry.options["task"] not in _READER_TASKS:
            raise UserError(
                f"The reader {entry.name!r} ({entry.source}) has task={entry.options['task']!r}. Register it with "
                'task="classification" if it labels whole images, or with task="detection" if it adds objects.'
            )
    layouts: list[Layout] = []
    objections: list[str] = []
    # Detection comes first by default, because the image folders of a detection dataset may look like classes.
    for wanted in dict.fromkeys([task or "detection", *_READER_TASKS]):
        of_task = [each for each in entries.values() if each.options["task"] == wanted]
        # Fallback readers come last: a labelling tool's files often stay beside the export that was made from them.
        for is_fallback in (False, True):
            layouts = layouts or _try_readers(
                data, [each for each in of_task if each.options["fallback"] == is_fallback]
            )
        if not name:
            objections += filter(None, (getattr(each.reader, "objection", None) for each in layouts))
            layouts = [each for each in layouts if not getattr(each.reader, "objection", None)]
    # If one reader objected and a reader of objects fits, the data is ambiguous, unless detection was asked for.
    if objections and (not layouts or (layouts[0].has_objects and task != "detection")):
        boxes = [f"For the boxes, give `{each.entry.name}` there, or a detector's recipe." for each in layouts[:1]]
        raise UserError(" ".join([objections[0], *boxes]))
    if len(layouts) > 1:
        found = [f"  {each.entry.name}: {some_of(dict.fromkeys(each.splits.values()), 3)}" for each in layouts]
        advice = "Name one of those files as --data, or the layout as DATASETS.FORMAT (for check-data, --format)."
        raise UserError("\n".join([f"{path} fits {len(layouts)} layouts:", *found, advice]))
    if not layouts:
        for suffixes, kind in _UNSUPPORTED_FILES.items():
            if files := data.files(*suffixes):
                raise NoLayout(f"{files[0]} looks like {kind}.")
        expected = [
            f"  {key}: {(entry.target.__doc__ or '').strip().partition(chr(10))[0]}" for key, entry in entries.items()
        ]
        raise NoLayout("\n".join([f"{path} fits no layout. {_describe_contents(data)} The layouts are:", *expected]))
    return layouts[0]


def refuse_two_readings(layout: Layout) -> None:
    """Raises if a detection layout's split folders have class folders beside them, since either could be meant."""
    root = layout.data.root
    folders = [name for name in layout.data.subfolders(root) if layout.data.listing(root / name).images]
    owners = {source.relative_to(root).parts[0] for source in layout.splits.values() if root in source.parents}
    if not layout.data.file and owners <= set(filter(is_role_name, folders)) and len(folders) - 2 >= len(owners) >= 2:
        recognise(root, "classification")


def _try_readers(data: DataFolder, entries: list[Entry]) -> list[Layout]:
    readers = [(entry, entry.target(data)) for entry in entries]
    return [Layout(data, entry, reader, dict(data.stamps)) for entry, reader in readers if reader.splits]


def _describe_contents(data: DataFolder) -> str:
    if data.file:
        return "It is no annotation file of a known kind."
    listings = [listing for _, listing in data.walk(data.root)]
    others = [name for listing in listings for name in listing.others]
    examples = {Path(name).suffix.lower(): name for name in reversed(others)}
    kinds = Counter(Path(name).suffix.lower() for name in others).most_common(6)
    found = [
        f"{sum(len(listing.images) for listing in listings):,} images",
        *(f"{count:,} {suffix or 'other'} files such as {examples[suffix]}" for suffix, count in kinds),
        f"the folders {some_of(listings[0].folders)}" if listings[0].folders else "no folders",
    ]
    return f"It has {', '.join(found)}."
