"""Writes predictions as a dataset, for `--format`, and never over labels that someone has corrected since."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from PIL import Image

from framework.annotations.folder import IMAGE_SUFFIXES, DataFolder
from framework.annotations.image_files import opened, shown_size
from framework.errors import UserError, some_of
from framework.io.files import write_text
from framework.runtime.log import logger
from framework.tasks.commands import Record
from framework.tasks.task import Task
from framework.workbench.predict.formats import IMAGES, WRITERS, FormatWriter

_LEDGER, _LEDGER_FORMAT = ".predicted.json", 1  # the digest of each file that `--format` has written in a folder
_STAGING = ".predicted.partial"


class DatasetWriter:
    """Takes each image's records, and keeps those that reach the threshold, with a copy of the image in images/."""

    def __init__(self, writer: FormatWriter, folder: Path, threshold: float, copies: bool) -> None:
        self._writer, self._folder, self._threshold, self._copies = writer, folder, threshold, copies
        self._stems = set[str]()
        self.boxes = 0

    def add(self, name: str, image: Path | Image.Image, records: Sequence[Record]) -> None:
        stem, suffix = os.path.splitext(name)
        if isinstance(image, Path):
            with opened(image) as header:
                size, kind = shown_size(header, None, image), str(header.format).lower()
            if self._copies and suffix.lower() not in IMAGE_SUFFIXES:  # by which a dataset's images are known
                stem, suffix = name, f".{kind}"
        else:
            size = image.height, image.width
        while stem.casefold() in self._stems:  # a.jpg and a.png would share a file of labels
            if not self._copies:
                raise UserError(f"{image} and another image differ only in their suffix or letter case. Rename one.")
            stem += "_"
        self._stems.add(stem.casefold())
        if self._copies:
            (copy := self._folder / IMAGES / (stem + suffix)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, copy) if isinstance(image, Path) else image.save(copy, quality=95)
        kept = [each for each in records if each["score"] >= self._threshold and _has_area(each["box"])]
        self._writer.add(stem + suffix, size, kept)
        self.boxes += len(kept)


def earlier_files(output: Path) -> dict[str, list[str]]:
    """Returns the digests that each file of an earlier `--format` may have, by its path inside `output`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        ledger = json.loads((output / _LEDGER).read_bytes())
        if ledger["format"] == _LEDGER_FORMAT:
            return {name: each for name, each in dict(ledger["files"]).items() if _is_of_a_format(name)}
    return {}


def refuse_changed_files(format_name: str, source: Path, output: Path) -> None:
    """Refuses an output folder where the dataset would replace, or mix with, files that are not as it wrote them."""
    copies, earlier = _needs_copies(source, output), earlier_files(output)
    if copies and source.resolve().is_relative_to((output / IMAGES).resolve()):
        raise UserError(f"--input: {source} is where --format would copy the images. Choose another --output.")
    present = {name for name in earlier if os.path.lexists(output / name) and (copies or not _is_image(name))}
    for top in (*WRITERS[format_name].outputs, *([IMAGES] if copies else [])):
        present.update(_files_under(output, top))
    if foreign := sorted(name for name in present if _digest(output / name) not in earlier.get(name, ())):
        raise UserError(
            f"--format would replace files in {output} that it has not written, or that were edited since: "
            f"{some_of(foreign)}. Move them away, or give another --output."
        )


@contextmanager
def write_dataset(
    format_name: str, source: Path, output: Path, task: Task, threshold: float
) -> Iterator[DatasetWriter]:
    """Yields a writer. When the block ends, its files take the place of any earlier dataset's in `output`."""
    kind, staging, copies = WRITERS[format_name], output / _STAGING, _needs_copies(source, output)
    if "boxes" not in task.fields:
        raise UserError(f"--format writes boxes, and the task {task.name!r} has none.")
    if lost := [key for key in ("mask", "keypoints") if {key, f"{key}s"} & {*task.fields} and key not in kind.fields]:
        logger.warning(f"--format {format_name} leaves out each box's {' and '.join(lost)}. --format coco has all.")
    shutil.rmtree(staging, ignore_errors=True)  # what a killed command left
    staging.mkdir(parents=True)
    try:
        with ExitStack() as files:
            writer = kind(staging, task.vocabulary, files)
            yield (dataset := DatasetWriter(writer, staging, threshold, copies))
            writer.finish()
        refuse_changed_files(format_name, source, output)  # again, as the predictions may have taken hours
        _move_into_place(staging, output, keeps_images=not copies)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    logger.info(f"{dataset.boxes:,} boxes are in {output / kind.outputs[0]}. --data {output} reads them as a dataset.")


def _move_into_place(staging: Path, output: Path, keeps_images: bool) -> None:
    """Lists the old and the new digests while files move, so that a kill leaves none that pass for a user's."""
    earlier = earlier_files(output)
    kept = {name: digests for name, digests in earlier.items() if keeps_images and _is_image(name)}
    names = [file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()]
    new = {name: [_digest(staging / name)] for name in names}
    _write_ledger(output, earlier | {name: [*earlier.get(name, ()), *new[name]] for name in new})
    for name in earlier.keys() - new.keys() - kept.keys():
        (output / name).unlink(missing_ok=True)
    for name in new:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(output / name)
    _write_ledger(output, kept | new)


def _write_ledger(output: Path, files: dict[str, list[str]]) -> None:
    write_text(output / _LEDGER, json.dumps({"format": _LEDGER_FORMAT, "files": files}) + "\n")


def _needs_copies(source: Path, output: Path) -> bool:
    """Tells whether the images have to be copied, or are in the output's images/ already."""
    return source.resolve() != (output / IMAGES).resolve()


def _files_under(output: Path, top: str) -> list[str]:
    if not (output / top).is_dir():
        return [top] if os.path.lexists(output / top) else []
    found = DataFolder(output).walk(output / top)
    return [(at / name).relative_to(output).as_posix() for at, each in found for name in (*each.images, *each.others)]


def _is_of_a_format(name: str) -> bool:
    top, *rest = name.replace("\\", "/").split("/")
    return top in (IMAGES, *(each for kind in WRITERS.values() for each in kind.outputs)) and ".." not in rest


def _is_image(name: str) -> bool:
    return name.startswith(f"{IMAGES}/")


def _digest(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _has_area(box: Sequence[float]) -> bool:
    return box[2] > box[0] and box[3] > box[1]
