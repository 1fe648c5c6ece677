"""Reads WebDataset's tar shards, in which the files of one sample share a key and are adjacent."""

import functools
import io
import itertools
import json
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from framework.annotations import limits
from framework.annotations.folder import PHOTO_SUFFIXES
from framework.annotations.packs import Member
from framework.annotations.readers.hf_records import LABEL_KEYS, first_key, has_objects
from framework.annotations.readers.shards import ShardReader
from framework.annotations.readers.yolo_project import listed_names
from framework.registry import READERS

_NAMES_FILES = ("classnames.txt", "classes.txt")
_FIELDS = (*PHOTO_SUFFIXES, ".cls", ".json")
_AUXILIARY_IMAGE = re.compile(r"\.(mask|seg|segmentation|depth)\.\w+$", re.IGNORECASE)
_SAMPLES_LOOKED_AT = 3
_MAX_PARTS = 16  # of one sample. More stems than this with one beginning, as in frame.001.jpg, are separate samples

Sample = tuple[str, list[tuple[tarfile.TarInfo, bytes]], dict[str, Any]]  # a key, the images, and the labels


@READERS.register("webdataset", task="classification", tracks_files=True, fallback=True)
class WebDataset(ShardReader):
    """WebDataset's tar files, with a .cls file, or JSON with `label`, for each image"""

    suffixes = (".tar", ".tar.gz", ".tgz")

    @functools.cached_property
    def _names_files(self) -> list[Path]:
        return self.data.files(*_NAMES_FILES)

    def fits(self, file: Path) -> bool:
        with _open_tar(file) as archive:
            # Stop at the first entry that no shard would have, because seeking in a compressed archive is slow.
            entries = itertools.takewhile(
                lambda each: _field(each) and each.size < limits.LABEL_FILE_BYTES, _files(archive)
            )
            for _, images, record in itertools.islice(_samples(archive, entries), _SAMPLES_LOOKED_AT):
                if images and _has_labels(record):
                    return has_objects(record) == self.reads_objects
        return False

    def class_names(self, file: Path) -> dict[int, str]:
        lists = [each for each in self._names_files if file.is_relative_to(each.parent)]
        return listed_names(self.data, lists[-1]) if lists else {}

    def records(self, file: Path) -> Iterator[tuple[Member, Mapping[str, Any]]]:
        with ExitStack() as stack:
            archive = stack.enter_context(_open_tar(file))
            is_uncompressed = isinstance(archive.fileobj, io.BufferedReader)
            store = None if is_uncompressed else stack.enter_context(self.unpacking(file))
            for key, images, record in _samples(archive, _files(archive)):
                if len(images) > 1 or (not images and _has_labels(record)):
                    raise ValueError(f"the sample {key} has {len(images)} images. Keep one, beside its labels")
                for entry, content in images:
                    place = store(content) if store else (os.path.abspath(file), entry.offset_data)
                    yield self.member(file, os.path.normpath(entry.name), content, place), record


@READERS.register("webdataset_boxes", task="detection", tracks_files=True, fallback=True)
class WebDatasetBoxes(WebDataset):
    """WebDataset's tar files, with JSON that has `objects` for each image"""

    reads_objects = True


@contextmanager
def _open_tar(file: Path) -> Iterator[Any]:
    try:
        with tarfile.open(file) as archive:
            if not archive.offset:
                raise ValueError("it is damaged or empty: it starts with zeros. Copy it again")
            yield archive
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"it is damaged, or is no tar file: {str(error).splitlines()[0].rstrip(':')}") from None


def _files(archive: Any) -> Iterator[tarfile.TarInfo]:
    while entry := archive.next():
        archive.members.clear()
        if entry.isreg() and not entry.issparse() and not os.path.basename(entry.name).startswith("."):
            yield entry
    # tarfile treats a damaged header, or a file truncated between two entries, as a normal end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it is damaged or cut short at byte {archive.offset:,}. Copy it again")


def _has_labels(record: dict[str, Any]) -> bool:
    return has_objects(record) or first_key(LABEL_KEYS, record) is not None


def _field(entry: tarfile.TarInfo) -> str:
    return os.path.splitext(entry.name)[1].lower()


def _samples(archive: Any, entries: Iterator[tarfile.TarInfo]) -> Iterator[Sample]:
    """Yields the samples. As in the WebDataset library, s0.input.jpg and s0.cls share the key before the first dot.

    Where every file of labels has an image with its whole stem, as a.rf.1.cls has a.rf.1.jpg, those are the samples.
    """

    def short_key(part: Sample) -> str:
        folder, name = os.path.split(part[0])
        return os.path.join(folder, name.partition(".")[0])

    for key, group in itertools.groupby(_by_stem(archive, entries), short_key):
        parts = list(itertools.islice(group, _MAX_PARTS + 1))
        if len(parts) > _MAX_PARTS or all(images or not _has_labels(record) for _, images, record in parts):
            yield from itertools.chain(parts, group)  # noqa: B031 - the rest of the group
            continue
        if len({repr(record["label"]) for *_, record in parts if "label" in record}) > 1:
            raise ValueError(f"the sample {key} has several files with different labels. Keep one")
        merged = {name: value for *_, record in parts for name, value in record.items()}
        yield key, [image for _, images, _ in parts for image in images], merged


def _by_stem(archive: Any, entries: Iterator[tarfile.TarInfo]) -> Iterator[Sample]:
    """Yields the images and labels of each stem. Auxiliary images, such as a.mask.png, are left out."""
    wanted = (each for each in entries if _field(each) in _FIELDS and not _AUXILIARY_IMAGE.search(each.name))
    for key, own in itertools.groupby(wanted, lambda entry: os.path.splitext(entry.name)[0]):
        images, record = [], dict[str, Any]()
        for entry in own:
            field = _field(entry)
            limit = limits.PACKED_IMAGE_BYTES if field in PHOTO_SUFFIXES else limits.LABEL_FILE_BYTES
            if entry.size > limit:
                raise ValueError(f"{entry.name} is larger than {limit:,} bytes, the limit for a file of its kind")
            content = archive.extractfile(entry).read()
            if field in PHOTO_SUFFIXES:
                images.append((entry, content))
            else:
                record = _merge_labels(record, entry, content)
        yield key, images, record


def _merge_labels(record: dict[str, Any], entry: tarfile.TarInfo, content: bytes) -> dict[str, Any]:
    """Returns `record` with a .cls or .json entry merged in. A .cls file's class overrides one in the JSON."""
    try:
        if _field(entry) == ".cls":
            text = content.decode("utf-8-sig").strip()
            return record | {"label": int(text) if text.removeprefix("-").isdecimal() else text}
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{entry.name} cannot be read: {error}") from None
    return (fields if isinstance(fields, dict) else {"objects": fields}) | record
