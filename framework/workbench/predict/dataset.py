"""Writes predictions as a dataset, for `--format`, and never over corrected labels or an image's only copy."""

import functools
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image

from framework.annotations.folder import IMAGE_SUFFIXES, DataFolder
from framework.annotations.image_files import opened, shown_size
from framework.annotations.layouts import find_corrections
from framework.annotations.predicted import IMAGES
from framework.annotations.prediction_ledger import Original, digest_of, read_ledger, write_ledger
from framework.errors import UserError, some_of
from framework.runtime.log import logger
from framework.tasks.commands import Record
from framework.tasks.task import Task
from framework.workbench.predict.formats import WRITERS, FormatWriter

_STAGING = ".predicted.partial"


class DatasetWriter:
    """Takes each image's records, and keeps those that reach the threshold, with a copy of the image in images/."""

    def __init__(self, writer: FormatWriter, folder: Path, threshold: float, copies: bool) -> None:
        self._writer, self._folder, self._threshold, self._copies = writer, folder, threshold, copies
        self._stems = set[str]()
        self.boxes = 0
        self.sources: dict[str, Path] = {}  # of each copy, by its path inside the folder
        self.videos: dict[Path, str] = {}  # the digest of each, as it was at its first frame

    def add(self, name: str, image: Path | Image.Image, records: Sequence[Record], source: Path) -> None:
        """Adds an image file, or a frame of the video `source`."""
        name = self._writer.name_for_copy(name) if self._copies else name
        stem, suffix = os.path.splitext(name)
        if isinstance(image, Path):
            with opened(image) as header:
                size, kind = shown_size(header, None, image), str(header.format).lower()
            if self._copies and suffix.lower() not in IMAGE_SUFFIXES:  # by which a dataset's images are known
                stem, suffix = name, f".{kind}"
        else:
            size = image.height, image.width
            if source not in self.videos:
                self.videos[source] = digest_of(source)
        while stem.casefold() in self._stems:  # a.jpg and a.png would share a file of labels
            if not self._copies:
                raise UserError(f"{image} and another image differ only in their suffix or letter case. Rename one.")
            stem += "_"
        self._stems.add(stem.casefold())
        if self._copies:
            (copy := self._folder / IMAGES / (stem + suffix)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, copy) if isinstance(image, Path) else image.save(copy, quality=95)
            self.sources[f"{IMAGES}/{stem}{suffix}"] = source
        kept = [each for each in records if each["score"] >= self._threshold and _has_area(each["box"])]
        self._writer.add(stem + suffix, size, kept)
        self.boxes += len(kept)


def earlier_files(output: Path) -> dict[str, list[str]]:
    """Returns the digests that each file of an earlier `--format` may have, by its path inside `output`."""
    return {name: digests for name, digests in read_ledger(output).files.items() if _is_of_a_format(name)}


def refuse_changed_files(format_name: str, source: Path, inputs: Collection[Path], output: Path) -> None:
    """Refuses an output folder where the dataset would replace, or mix with, files that could not be made again.

    Those are the files that are not as it wrote them, the copies whose originals are gone or have changed, and the
    copies that a tool's export labels. `inputs` are the files in `source`.
    """
    copies, earlier = _needs_copies(source, output), earlier_files(output)
    if copies and source.resolve().is_relative_to((output / IMAGES).resolve()):
        raise UserError(f"--input: {source} is where --format would copy the images. Choose another --output.")
    present = {name for name in earlier if os.path.lexists(output / name) and (copies or not _is_image(name))}
    for top in (*WRITERS[format_name].outputs, *([IMAGES] if copies else [])):
        present.update(_files_under(output, top))
    digests = {name: digest_of(output / name) for name in sorted(present)}
    if foreign := [name for name, digest in digests.items() if digest not in earlier.get(name, ())]:
        raise UserError(
            f"--format would replace files in {output} that it has not written, or that were edited since: "
            f"{some_of(foreign)}. Move them away, or give another --output."
        )
    if lone := _only_copies({name: each for name, each in digests.items() if _is_image(name)}, inputs, output):
        raise UserError(
            f"--format would delete {len(lone):,} images in {output} whose originals are gone, changed or unknown: "
            f"{some_of(lone)}. Give another --output, or move the earlier dataset away."
        )
    if any(map(_is_image, digests)) and (corrections := find_corrections(output)):
        raise UserError(
            f"--format would replace the images that are labelled in {some_of(corrections, 3)}. Give another --output. "
            f"To predict the same images again, give --input {output / IMAGES}."
        )


def _only_copies(copies: dict[str, str], inputs: Collection[Path], output: Path) -> list[str]:
    """Returns the names of the copies, given with their digests, whose originals cannot be found."""
    originals, folder = read_ledger(output).originals, (output / IMAGES).resolve()

    @functools.cache
    def content(file: Path) -> str:
        return "" if Path(os.path.realpath(file)).is_relative_to(folder) else digest_of(file)  # a link to a copy

    missing = {}
    for name, digest in copies.items():
        original = originals.get(digest)
        if not (original and original.digest and content(output / original.path) == original.digest):
            missing[name] = original.digest if original else digest
    moved = set(map(content, inputs)) - {""} if missing else set()
    return [name for name, digest in missing.items() if digest not in moved]


@contextmanager
def write_dataset(
    format_name: str, source: Path, inputs: Collection[Path], output: Path, task: Task, threshold: float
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
        refuse_changed_files(format_name, source, inputs, output)  # again, as the predictions may have taken hours
        _move_into_place(staging, output, dataset, keeps_images=not copies)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    logger.info(f"{dataset.boxes:,} boxes are in {output / kind.outputs[0]}. --data {output} reads them as a dataset.")


def _move_into_place(staging: Path, output: Path, dataset: DatasetWriter, keeps_images: bool) -> None:
    """Lists the old and the new digests while files move, so that a kill leaves none that pass for a user's."""
    ledger, earlier = read_ledger(output), earlier_files(output)
    kept = {name: digests for name, digests in earlier.items() if keeps_images and _is_image(name)}
    names = [file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()]
    new = {name: [digest_of(staging / name)] for name in names}
    for name, source in dataset.sources.items():
        (digest,) = new[name]
        ledger.originals[digest] = Original(_path_from(output, source), dataset.videos.get(source, digest))
    ledger.files = earlier | {name: [*earlier.get(name, ()), *new[name]] for name in new}
    write_ledger(output, ledger)
    for name in earlier.keys() - new.keys() - kept.keys():
        (output / name).unlink(missing_ok=True)
    for name in new:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(output / name)
    ledger.files = kept | new
    listed = {digest for digests in ledger.files.values() for digest in digests}
    ledger.originals = {digest: each for digest, each in ledger.originals.items() if digest in listed}
    write_ledger(output, ledger)


def _path_from(folder: Path, file: Path) -> str:
    """Returns a relative path, which holds when both move together. Between Windows' drives there is none."""
    folder, file = folder.resolve(), file.resolve()
    return os.path.relpath(file, folder) if file.drive == folder.drive else str(file)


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


def _has_area(box: Sequence[float]) -> bool:
    return box[2] > box[0] and box[3] > box[1]
