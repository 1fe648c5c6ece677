"""The base class of the readers for labelling tools' formats."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations import limits
from framework.annotations.builder import IndexBuilder
from framework.annotations.folder import DataFolder
from framework.annotations.packs import Member
from framework.annotations.readers.coco.fields import read_json
from framework.annotations.readers.damaged import with_damaged
from framework.annotations.readers.geometry import Shape, merge_groups
from framework.annotations.splits import name_splits, role_of, split_of_folder
from framework.errors import UserError, some_of


@dataclass
class AnnotatedImage:
    """One image with its annotations.

    Attributes:
        image: its path or name.
        size: its recorded height and width, or zeros.
        split: its split, if one file holds several.
        label: for classification, a class name or a list of tags.
        member: where the image is stored, if it is in a shard.
        notes: a phrase for each thing that was left out or chosen. Equal phrases are reported once, after their count.
        rereadings: such phrases for what `Findings.reread` records.
        is_skipped: the image is left out, and only its notes are reported.
    """

    image: str
    shapes: list[Shape] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    split: str = ""
    label: str | list[str] | None = None
    member: Member | None = None
    notes: list[str] = field(default_factory=list)
    rereadings: list[str] = field(default_factory=list)
    is_skipped: bool = False

    def skip_shape(self, kind: str, boxless_kinds: Collection[str]) -> None:
        """Notes that a shape with no box is left out. A shape of an unknown kind might have one, so it is an error."""
        if kind not in boxless_kinds:
            raise ValueError(f"a shape is of the kind {kind!r}, which is not read")
        self.notes.append(f"shapes of the kind {kind!r} have no box, and were left out")


class ToolReader:
    """Reads a format whose files describe images one by one. A subclass implements `files` and `read_file`.

    Attributes:
        classes: the classes that the files declare, whether or not they are used.
        in_fractions, may_be_corners: as in `IndexBuilder`.
    """

    in_fractions = may_be_corners = False

    def __init__(self, data: DataFolder) -> None:
        self.data, self.classes = data, set[str]()
        files = self.files()
        self._sources: dict[str, tuple[list[Path], str]] = {}
        # Files named after images hold one image's annotations each, and their folders give the splits.
        self._is_per_image = len(files) > 1 and any(file.stem in self._by_stem for file in files)
        files = with_damaged(data, files, self._by_stem if self._is_per_image else ())
        if self._is_per_image:
            # Include the files that `files` did not recognise, because they are damaged or too long to sniff.
            folders, alike = {file.parent for file in files}, data.files(files[0].suffix.lower())
            files = sorted({*files, *(each for each in alike if each.parent in folders and each.stem in self._by_stem)})
            for file in files:
                self._sources.setdefault(split_of_folder(file.parent, data.root), ([], ""))[0].append(file)
        split_files = () if self._is_per_image else ((file.stem, file) for file in files)
        for name, file in name_splits(split_files, data.root).items():
            inner = self.splits_in(file)
            for split in inner if len(inner) > 1 else [""]:
                # CVAT calls a task that is in no subset `default`.
                own = "train" if split == "default" and "train" not in map(role_of, inner) else split
                self._sources[f"{name}/{own}" if own in self._sources else own or name] = [file], split
        self.splits = {name: Path(os.path.commonpath(files)) for name, (files, _) in self._sources.items()}

    def files(self) -> list[Path]:
        """Returns the annotation files of this format, or none if the data is in another format."""
        raise NotImplementedError

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        """Yields each image that a file describes. A faulty record raises a ValueError."""
        raise NotImplementedError

    def images_in(self, file: Path, index: IndexBuilder) -> Iterator[AnnotatedImage]:
        """Yields what `read_file` does. A reader that needs the index, to report to it, implements this instead."""
        return self.read_file(file)

    def splits_in(self, file: Path) -> list[str]:
        """Returns the names of the splits inside one file, for formats that have such."""
        return []

    def read(self, split: str, index: IndexBuilder) -> None:
        files, inner = self._sources[split]
        notes, rereadings = Counter[str](), Counter[str]()
        used: set[Path] = set()
        for file in files:
            try:
                with index.findings.collecting():
                    for item in (each for each in self.images_in(file, index) if inner in ("", each.split)):
                        notes.update(item.notes)
                        rereadings.update(item.rereadings)
                        if self._is_per_image:
                            item.image = self._image_for(file, item.image)
                            used.add(Path(item.image))
                        if not item.is_skipped:
                            add_to_index(item, index)
            except (ValueError, OverflowError, msgspec.ValidationError) as error:
                index.error(f"{file}: {str(error).rstrip('.')}.")
        index.in_fractions, index.may_be_corners = self.in_fractions, self.may_be_corners
        index.folder = self.data.root if self._is_per_image else None
        for name in self.classes:
            index.add_class(name)
        index.sort_classes()
        for text, count in notes.items():
            index.repair(f"{self.splits[split]}: {count} {text}.")
        for text, count in rereadings.items():
            index.findings.reread(f"{self.splits[split]}: {count} {text}.")
        if self._is_per_image and (unlabelled := self._unlabelled_images(used)):
            index.repair(
                f"{self.splits[split]}: {len(unlabelled)} images have no file of labels, and were left out: "
                f"{some_of(unlabelled)}."
            )

    def sniff(self, suffixes: Sequence[str], *marks: bytes) -> list[Path]:
        """Returns the files with one of the `suffixes` that contain all the `marks` near their start or end."""
        samples = ((file, self.data.sample(file)) for file in self.data.files(*suffixes))
        return [file for file, sample in samples if all(mark in sample for mark in marks)]

    def read_json(self, file: Path, kind: Any) -> Any:
        if self.data.watch(file) > limits.LABEL_FILE_BYTES and self._is_per_image:
            raise UserError(
                f"{file} is larger than {limits.LABEL_FILE_BYTES:,} bytes, the limit for one image's labels."
            )
        return msgspec.convert(read_json(file), kind, strict=False)

    def image_named(self, stem: str, file: Path) -> str | None:
        """Returns the path from the root of the image with that stem. If there are several, the nearest to `file`."""
        own = file.parent.relative_to(self.data.root).parts

        def nearness(image: Path) -> tuple[bool, int, bool]:
            # An export that is put beside predictions may bring its own copy of an image.
            is_predicted = any(map((self.data.root.absolute() / image).is_relative_to, self.data.uncorrected))
            return image.parent.parts == own, len(set(own) & set(image.parent.parts)), not is_predicted

        images = sorted(self._by_stem.get(stem, ()), key=nearness, reverse=True)
        if len(images) > 1 and nearness(images[0]) == nearness(images[1]):
            raise ValueError(f"it could be for {images[0]} or for {images[1]}. Rename one of them")
        return images[0].as_posix() if images else None

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for folder, listing in self.data.walk(self.data.root):
            for name in listing.images:
                images[os.path.splitext(name)[0]].append(folder.relative_to(self.data.root) / name)
        return images

    def _image_for(self, file: Path, recorded: str) -> str:
        """Returns the image of a per-image file. The file's name wins, since the recorded name goes stale."""
        beside = (file.parent.relative_to(self.data.root) / recorded.replace("\\", "/")).as_posix()
        is_right = Path(beside).stem == file.stem and Path(beside) in self._by_stem.get(file.stem, ())
        return beside if is_right else self.image_named(file.stem, file) or beside

    def _unlabelled_images(self, used: set[Path]) -> list[str]:
        folders = {image.parent for image in used}
        return [
            each.name for same in self._by_stem.values() for each in same if each.parent in folders and each not in used
        ]


def without_untagged(images: list[AnnotatedImage], others_have_several: bool = False) -> list[AnnotatedImage]:
    """Skips the images whose list of tags is empty, unless some image has several. Then having none is a label too."""
    has_several = others_have_several or any(len(set(each.label or ())) > 1 for each in images)
    for each in images:
        if not (each.label or each.is_skipped or has_several):
            each.is_skipped, each.notes = True, ["images have no label, and were left out"]
    return images


def add_to_index(item: AnnotatedImage, index: IndexBuilder) -> None:
    index.add_image(item.member or item.image, item.label, [side if 0 < side < 2**30 else 0 for side in item.size])
    for each in merge_groups(item.shapes):
        xs, ys = zip(*(point for part in each.parts for point in part), strict=True)
        outline = [[value for point in part for value in point] for part in each.parts if each.is_outline]
        box = each.corners or (min(xs), min(ys), max(xs), max(ys))
        index.add_object(each.label, box, outline, difficult=each.difficult, crowd=each.crowd, fields=each.fields)
