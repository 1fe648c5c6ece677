"""Finds what `predict` has written in a dataset's folder, so that its labels give way to a user's corrections."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from framework.annotations.content import file_hashes, image_hashes
from framework.annotations.folder import DataFolder
from framework.annotations.index import Index
from framework.annotations.layout import Layout
from framework.annotations.prediction_ledger import LEDGER, PREDICTIONS, digest_of, has_predictions, read_ledger
from framework.annotations.readers.yolo_project import project_files
from framework.annotations.splits import role_of
from framework.errors import UserError, some_of
from framework.io.files import has_mark, is_own_picture

IMAGES = "images"
ORIGIN = "Model-labelled: predicted by Visionrig"

_PROJECT = "data.yaml"
_CLASS_LISTS = (_PROJECT, "label_config.xml")


@dataclass(frozen=True)
class Predicted:
    """One output folder of `predict`. Paths are absolute.

    Attributes:
        unedited, edited: the files of `--format` other than images, by whether they are still as it wrote them.
        drawn: predictions.json and the pictures, which are no part of any dataset.
    """

    folder: Path
    unedited: frozenset[Path]
    edited: frozenset[Path]
    drawn: frozenset[Path]

    @property
    def unedited_labels(self) -> list[Path]:
        return sorted(file for file in self.unedited if not self._is_class_list(file))

    @property
    def is_corrected(self) -> bool:
        """Whether some of its labels were edited in place."""
        return not all(map(self._is_class_list, self.edited))

    @property
    def is_exported_over(self) -> bool:
        """Whether a tool has replaced data.yaml too, so that the unedited labels may number the classes otherwise."""
        project = self.folder / _PROJECT
        return self.is_corrected and project in self.edited and not _has_origin(project)

    def _is_class_list(self, file: Path) -> bool:
        return file.name in _CLASS_LISTS and file.parent == self.folder


def find_predicted(data: DataFolder) -> list[Predicted]:
    """Returns the output folders of `predict` that are in the data, or that hold the file that names it."""
    root = _absolute(data.root)
    folders = [root, root.parent] if data.file else [_absolute(folder) for folder, _ in data.walk(data.root)]
    return [_survey(data, folder) for folder in folders if os.path.isfile(folder / LEDGER) or has_predictions(folder)]


def began_as_predictions(layout: Layout) -> bool:
    """Returns whether it reads files that `predict` wrote, even if they were edited, or copied without the ledger."""
    label_folders = [images.parent / "labels" for images in layout.data.uncorrected]
    if layout.entry.name == "yolo" and any(layout.data.listing(each).others for each in label_folders):
        return True
    return any(map(_has_origin, set(layout.splits.values())))


def without_additions(data: DataFolder, outputs: Sequence[Predicted]) -> DataFolder:
    """Returns the data without the files, other than images, that were put beside the predictions."""
    written = {file for each in outputs for file in each.unedited | each.edited}
    listings = (pair for each in outputs for pair in data.walk(each.folder))
    return data.without({at / name for at, listing in listings for name in listing.others} - written)


def without_predictions(data: DataFolder, outputs: Sequence[Predicted]) -> DataFolder:
    return data.without(file for each in outputs for file in each.unedited | each.edited)


def without_pictures(data: DataFolder, outputs: Sequence[Predicted]) -> DataFolder:
    return data.without(file for each in outputs for file in each.drawn)


def without_overruled(data: DataFolder, outputs: Sequence[Predicted], fits: Callable[[DataFolder], bool]) -> DataFolder:
    """Returns the data without the unedited predictions, if it has any other source of labels.

    Labels that were corrected in place are one source with the rest of their dataset, in which the user may have
    found nothing to change. `fits` tells whether any reader finds objects in a view of the data.
    """

    def has_other_source(view: DataFolder, among: Sequence[Predicted]) -> bool:
        return fits(_hide(view, among, edited_too=True))

    outputs = [each for each in outputs if each.unedited | each.edited]  # the others had no --format
    if data.file:
        named = _absolute(data.file)
        return _hide(data, [each for each in outputs if named not in each.unedited | each.edited])
    # An output that serves as a split, beside other splits, competes only with what is in its own folder.
    outputs = [
        each
        for each in outputs
        if not role_of(os.path.relpath(each.folder, data.root)) or has_other_source(DataFolder(each.folder), [each])
    ]
    if not outputs or has_other_source(data, outputs):
        return _hide(data, outputs)
    if not any(each.is_corrected for each in outputs):
        return data
    view = _hide(data, [each for each in outputs if each.is_exported_over or not each.is_corrected])
    try:
        fits(view)
    except UserError:  # a tool's list of classes contradicts data.yaml
        return _hide(data, outputs)
    return view


def describe_unedited(data: DataFolder, outputs: Sequence[Predicted], sources: Iterable[Path]) -> list[str]:
    """Returns a warning for each output whose unedited labels are read, as one of the splits' `sources`."""
    read, warnings = set(map(_absolute, sources)), []
    for each in outputs:
        files = [file for file in each.unedited_labels if file not in data.hidden]
        if files and read & (each.unedited | each.edited):
            names = some_of([file.relative_to(each.folder).as_posix() for file in files], 3)
            warnings.append(
                f"{each.folder}: the labels in {names} are a model's predictions, with no corrections, and are read as "
                "they are."
            )
    return warnings


def describe_left_out(data: DataFolder, output: Predicted, indexes: Sequence[Index]) -> str:
    """Returns a message about the predictions that are passed over and the images that `indexes` lack, if any."""
    top = output.folder / IMAGES
    read = {_absolute(str(index.path(position))) for index in indexes for position in range(len(index))}
    missing = [at / name for at, listing in data.walk(top) for name in listing.images if at / name not in read]
    if missing and (copies := {file.name for file in read if not file.is_relative_to(top)}):
        # An export may bring its own copies of the images, renamed or encoded anew.
        is_copied = np.isin(file_hashes(list(map(str, missing)), top), np.concatenate([*map(image_hashes, indexes)]))
        missing = [file for file, found in zip(missing, is_copied, strict=True) if not (found or file.name in copies)]
    sentences = []
    if hidden := [file.relative_to(output.folder).as_posix() for file in output.unedited_labels if file in data.hidden]:
        sources = some_of(dict.fromkeys(index.source for index in indexes), 3)
        sentences.append(
            f"the unedited predictions in {some_of(hidden, 3)} are passed over for the labels of {sources}."
        )
    if missing:
        names = some_of([file.relative_to(top).as_posix() for file in missing])
        sentences.append(f"{len(missing):,} images have no corrections, and were left out: {names}.")
    return f"{output.folder}: {' '.join(sentences)}" if sentences else ""


def _survey(data: DataFolder, folder: Path) -> Predicted:
    files = read_ledger(folder).files
    digests = {name: digest_of(folder / name) for name in files if not name.startswith(f"{IMAGES}/")}
    unedited = frozenset(folder / name for name, digest in digests.items() if digest in files[name])
    edited = frozenset(folder / name for name, digest in digests.items() if digest) - unedited
    listings = (each for top in ("pictures", "masks") for each in data.walk(folder / top))
    pictures = filter(is_own_picture, (at / name for at, listing in listings for name in listing.images))
    own = [folder / PREDICTIONS] if has_predictions(folder) else []
    return Predicted(folder, unedited, edited, frozenset([*own, *pictures]))


def _hide(data: DataFolder, outputs: Sequence[Predicted], edited_too: bool = False) -> DataFolder:
    files = {file for each in outputs for file in (each.unedited | each.edited if edited_too else each.unedited)}
    view = data.without(files, uncorrected=[each.folder / IMAGES for each in outputs])
    if not outputs or project_files(view):
        return view
    # YOLO labels that came with no list of classes go by the one in data.yaml.
    labelled = {
        each.folder / _PROJECT
        for each in outputs
        for file in map(_absolute, view.files(".txt"))
        if file.is_relative_to(each.folder / IMAGES) or file.is_relative_to(each.folder / "labels")
    }
    return data.without(files - labelled, uncorrected=view.uncorrected)


def _has_origin(file: Path) -> bool:
    return has_mark(file, rb"(?s)\A.{0,100}" + ORIGIN.encode())


def _absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(path))
