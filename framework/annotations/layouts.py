"""Recognises a dataset's layout by trying each registered reader."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from framework.annotations import predicted
from framework.annotations.agreement import read_quietly
from framework.annotations.builder import Wanted
from framework.annotations.folder import DataFolder
from framework.annotations.index import Index
from framework.annotations.kept_layouts import kept_layout
from framework.annotations.layout import Layout
from framework.annotations.predicted import Predicted
from framework.annotations.reading import read_split
from framework.annotations.sources import as_one, by_priority, try_readers, try_readers_quietly, with_each_rival_alone
from framework.annotations.splits import is_role_name
from framework.annotations.unread_formats import describe_packed_data, describe_unread_format, describe_zipped_labels
from framework.errors import UserError, some_of, suggest
from framework.registry import READERS, Entry

_READER_TASKS = ("detection", "classification")


class NoLayout(UserError):
    """Raised when no reader fits the data."""


def recognise(path: Path, task: str | None = None, name: str = "") -> Layout:
    """Returns the one layout that fits `path`, or raises a UserError that says what was found.

    Args:
        task: the readers to try first, "classification" or "detection". The default is "detection".
        name: the only reader to try, if the user has named one. Its `objection` is then ignored.
    """
    data, entries = DataFolder(path), _readers(name)
    outputs = predicted.find_predicted(data)
    if kept := kept_layout(path, lambda: _every_reading(data, outputs, entries)):
        return kept
    if not outputs:
        return _choose(data, entries, task, is_named=bool(name))
    layout = _choose(_with_corrections(data, outputs, entries), entries, task, is_named=bool(name))
    unedited = predicted.describe_unedited(layout.data, outputs, layout.splits.values())
    if unedited and not (name or data.file):
        _refuse_unread_corrections(predicted.without_predictions(layout.data, outputs), layout)
    warnings = [*unedited, *_describe_overruled(layout, outputs)]
    return replace(layout, notes=(*layout.notes, *((text, True) for text in warnings)))


def find_corrections(output: Path) -> list[Path]:
    """Returns the sources of labels, other than `predict`'s own, that name images in its `output`'s images/."""
    data, images = DataFolder(output), (output / predicted.IMAGES).resolve()
    outputs = predicted.find_predicted(data)
    rest = predicted.without_predictions(predicted.without_pictures(data, outputs), outputs)
    detectors = [each for each in _readers("") if each.options["task"] == "detection"]
    layouts = try_readers_quietly(rest, detectors)
    indexes = (read_split(layout, name, Wanted(shapes=True))[0] for layout in layouts for name in layout.splits)

    def labels_a_copy(index: Index) -> bool:
        files = (Path(str(index.path(position))) for position in np.unique(index.owners()).tolist())
        return any(file.resolve().is_relative_to(images) for file in files)

    return [index.source for index in indexes if index and labels_a_copy(index)]


def refuse_two_readings(layout: Layout) -> None:
    """Raises if a detection layout's split folders have class folders beside them, since either could be meant."""
    root = layout.data.root
    folders = [name for name in layout.data.subfolders(root) if layout.data.listing(root / name).images]
    owners = {source.relative_to(root).parts[0] for source in layout.splits.values() if root in source.parents}
    if not layout.data.file and owners <= set(filter(is_role_name, folders)) and len(folders) - 2 >= len(owners) >= 2:
        recognise(root, "classification")


def _readers(name: str) -> list[Entry]:
    entries = READERS.entries()
    if name and name not in entries:
        raise UserError(f"No reader is registered as {name!r}. {suggest(name, entries)}")
    readers = [entries[name]] if name else list(entries.values())
    for entry in readers:
        if entry.options["task"] not in _READER_TASKS:
            raise UserError(
                f"The reader {entry.name!r} ({entry.source}) has task={entry.options['task']!r}. Register it with "
                'task="classification" if it labels whole images, or with task="detection" if it adds objects.'
            )
    return readers


def _choose(data: DataFolder, entries: Sequence[Entry], task: str | None, is_named: bool) -> Layout:
    layouts: list[Layout] = []
    passed_over: list[Layout] = []
    objections: list[str] = []
    guesses: list[Layout] = []
    # Detection comes first by default, because the image folders of a detection dataset may look like classes.
    for wanted in dict.fromkeys([task or "detection", *_READER_TASKS]):
        found, passed_over = by_priority(data, [each for each in entries if each.options["task"] == wanted])
        guesses += [each for each in found if each.is_guess]
        layouts = [each for each in found if not each.is_guess]
        if not is_named:
            objections += filter(None, (getattr(each.reader, "objection", None) for each in layouts))
            layouts = [each for each in layouts if not getattr(each.reader, "objection", None)]
        if layouts:
            break
    # If one reader objected and a reader of objects fits, the data is ambiguous, unless detection was asked for.
    if objections and not layouts:
        raise UserError(describe_unread_format(data) or objections[0])
    if objections and layouts[0].has_objects and task != "detection":
        boxes = f"give `{layouts[0].entry.name}` as DATASETS.FORMAT (for check-data, --format), or a detector's recipe"
        raise UserError(f"{objections[0]} For the boxes, {boxes}.")
    if layouts:
        return as_one(layouts, passed_over)
    if known := describe_unread_format(data) or describe_packed_data(data):
        raise NoLayout(known)
    if guesses:
        return guesses[0]
    expected = [f"  {each.name}: {(each.target.__doc__ or '').strip().partition(chr(10))[0]}" for each in entries]
    problem = f"{data.file or data.root} fits no layout. {_describe_contents(data)} The layouts are:"
    raise NoLayout("\n".join([problem, *expected]))


def _with_corrections(data: DataFolder, outputs: Sequence[Predicted], entries: Sequence[Entry]) -> DataFolder:
    """Returns the data without the predictions that another source overrules, and without `predict`'s pictures."""
    detectors = [each for each in entries if each.options["task"] == "detection"]
    data = predicted.without_pictures(data, outputs)
    return predicted.without_overruled(data, outputs, lambda view: bool(try_readers(view, detectors)))


def _refuse_unread_corrections(rest: DataFolder, layout: Layout) -> None:
    """Raises if predictions would be read although `rest` has what may be their corrections."""
    if unread := describe_unread_format(rest) or describe_zipped_labels(rest):
        raise UserError(
            f"{unread} To read the model's predictions as they are, give `{layout.entry.name}` as DATASETS.FORMAT "
            "(for check-data, --format)."
        )


def _describe_overruled(layout: Layout, outputs: Sequence[Predicted]) -> list[str]:
    overruled = [each for each in outputs if each.is_corrected or layout.data.hidden.intersection(each.unedited_labels)]
    indexes = [index for name in layout.splits if overruled and (index := read_quietly(layout, name))]
    return [text for each in overruled if indexes and (text := predicted.describe_left_out(layout.data, each, indexes))]


def _every_reading(data: DataFolder, outputs: Sequence[Predicted], entries: Sequence[Entry]) -> list[Layout]:
    """Returns the layouts that a run may have begun with, before further files were put into its data."""
    views = [data]
    if outputs:
        views.append(predicted.without_additions(data, outputs))
        views += [predicted.without_pictures(each, outputs) for each in views]
        with suppress(UserError):
            views.append(_with_corrections(data, outputs, entries))
    layouts = [each for view in views for each in try_readers_quietly(view, entries)]
    layouts += [each for layout in layouts for each in with_each_rival_alone(layout)]
    return layouts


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
