"""Recognising a dataset's layout, and the splits in it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from framework.annotations.folder import DataFolder, Stamps
from framework.annotations.splits import candidates, is_plain, role_of
from framework.errors import UserError, some_of, suggest
from framework.registry import READERS, Entry

Part = Literal["whole", "kept", "held out"]


class NoLayout(UserError):
    pass


@dataclass(frozen=True)
class Layout:
    """`stamps` are of what was read to recognise it."""

    data: DataFolder
    entry: Entry
    reader: Any
    stamps: Stamps

    @property
    def has_objects(self) -> bool:
        return self.entry.options["task"] == "detection"

    @property
    def splits(self) -> dict[str, Path]:
        return self.reader.splits

    def find(self, wanted: str) -> str | None:
        """The layout's own name for a split. Data that is not split is for training."""
        if self.is_unsplit and (wanted == "all" or is_plain(wanted)):
            only = next(iter(self.splits))
            return only if wanted in ("all", only) or role_of(wanted) == "train" else None
        found = candidates(self.splits, wanted)
        if len(found) > 1:
            raise UserError(f"{self.data.root}: any of {self._listed(found)} could be the split {wanted!r}. {_CHOOSE}")
        return found[0] if found else None

    @property
    def is_unsplit(self) -> bool:
        return len(self.splits) == 1 and (bool(self.data.file) or not is_plain(next(iter(self.splits))))

    @property
    def lacks_validation(self) -> bool:
        return self.is_unsplit or not candidates(self.splits, "val")

    def choose(self, wanted: str, holds_out: bool) -> tuple[str, Part]:
        """With no validation split, training and validation share the training split."""
        role = role_of(wanted) if is_plain(wanted) else None
        lacks_validation = role in ("train", "val") and self.lacks_validation
        if lacks_validation and holds_out and (training := self.find(wanted if role == "train" else "train")):
            return training, "kept" if role == "train" else "held out"
        fallbacks = ("test", "train") if lacks_validation and role == "val" else ()
        if found := next(filter(None, map(self.find, (wanted, *fallbacks))), None):
            return found, "whole"
        raise UserError(f"{self.data.root} has no split {wanted!r}. It has: {self._listed(self.splits)}. {_CHOOSE}")

    def describe_others(self, split: str) -> str | None:
        """For the training split, a warning of those that are for none of training, validation and testing."""
        training = candidates(self.splits, "train")
        used = {*training, *candidates(self.splits, "val"), "trainval"}
        others = [name for name in self.splits if name not in used and role_of(name) != "test"]
        if training != [split] or not others:
            return None
        return (
            f"{self.data.root}: {len(others)} splits are left out, unless a dataset's `split` names them: "
            f"{self._listed(others)}."
        )

    def _listed(self, names: Any) -> str:
        sources = {name: self.splits[name] for name in names}
        shown = {
            n: s.relative_to(self.data.root) if s.is_relative_to(self.data.root) else s for n, s in sources.items()
        }
        return some_of((f"{source} ({name})" for name, source in shown.items()), 10)


_UNREAD = {
    (".tfrecord", ".record", ".tfrec"): "a TFRecord file, which is not read. Export the data as COCO JSON instead",
    (".ndjson",): "Labelbox's or Ultralytics' NDJSON, which is not read. Export the data as COCO JSON instead",
    (".arrow",): "what `save_to_disk` writes, which is not read. Export the data with `to_parquet` instead",
    (".parquet",): "parquet. That needs pip install 'visionrig[parquet]', a column of images, and `label` or `objects`",
    (".tar", ".tar.gz", ".tgz", ".zip"): "an archive, and no shard with each image beside its .cls or .json. Unpack it",
}
_CHOOSE = "Name a file or a folder further in as --data, or give the dataset's ARGS another `split`."


def recognise(path: Path, task: str | None = None, name: str = "") -> Layout:
    """`task` settles it where readers of both tasks fit. `name` is the one reader to use, if the user has said."""
    data, entries = DataFolder(path), READERS.entries()
    if name and name not in entries:
        raise UserError(f"No reader is registered as {name!r}. {suggest(name, entries)}")
    entries = {name: entries[name]} if name else entries
    layouts: list[Layout] = []
    objections: list[str] = []
    # A detector's annotations account for the folders that its images are in, which may look like classes.
    for wanted in dict.fromkeys([task or "detection", "detection", "classification"]):
        of_task = [each for each in entries.values() if each.options["task"] == wanted]
        # A tool's own files often stay beside the COCO, VOC or YOLO that was made from them, and that is what counts.
        for is_fallback in (False, True):
            layouts = layouts or _fitting(data, [each for each in of_task if each.options["fallback"] == is_fallback])
        if not name:
            objections += filter(None, (getattr(each.reader, "objection", None) for each in layouts))
            layouts = [each for each in layouts if not getattr(each.reader, "objection", None)]
    # Splits of boxes beside class folders are two readings, and only a detector's recipe has chosen one.
    if objections and (not layouts or (layouts[0].has_objects and task != "detection")):
        raise UserError(_describe_objection(objections[0], layouts))
    if len(layouts) > 1:
        found = [f"  {each.entry.name}: {some_of(dict.fromkeys(each.splits.values()), 3)}" for each in layouts]
        advice = "Name one of those files as --data, or the layout as DATASETS.FORMAT (for check-data, --format)."
        raise UserError("\n".join([f"{path} fits {len(layouts)} layouts:", *found, advice]))
    if not layouts:
        for suffixes, kind in _UNREAD.items():
            if files := data.files(*suffixes):
                raise NoLayout(f"{files[0]} looks like {kind}.")
        expected = [
            f"  {key}: {(entry.target.__doc__ or '').strip().partition(chr(10))[0]}" for key, entry in entries.items()
        ]
        raise NoLayout("\n".join([f"{path} fits no layout. {_contents(data)} The layouts are:", *expected]))
    return layouts[0]


def refuse_two_readings(layout: Layout) -> None:
    """Refuses a layout of boxes whose splits are in folders, if there are class folders beside those."""
    root = layout.data.root
    folders = [name for name in layout.data.subfolders(root) if layout.data.listing(root / name).images]
    owners = {source.relative_to(root).parts[0] for source in layout.splits.values() if root in source.parents}
    if not layout.data.file and owners <= set(filter(is_plain, folders)) and len(folders) - 2 >= len(owners) >= 2:
        recognise(root, "classification")


def _describe_objection(objection: str, others: list[Layout]) -> str:
    key = "DATASETS.FORMAT (for check-data, --format)"
    boxes = [f"For the boxes, give `{each.entry.name}` there, or a detector's recipe." for each in others[:1]]
    return " ".join([objection, f"To read the folders as classes, give `folders` as {key}.", *boxes])


def _fitting(data: DataFolder, entries: list[Entry]) -> list[Layout]:
    readers = [(entry, entry.target(data)) for entry in entries]
    return [Layout(data, entry, reader, dict(data.stamps)) for entry, reader in readers if reader.splits]


def _contents(data: DataFolder) -> str:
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
