"""What the readers of labelling tools' formats share. Each only maps its files to pages: an image and its shapes."""

import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations import limits
from framework.annotations.builder import IndexBuilder
from framework.annotations.folder import DataFolder
from framework.annotations.packs import Member
from framework.annotations.readers.coco.fields import class_name, read_json
from framework.annotations.splits import named_splits, role_of
from framework.errors import UserError, some_of

Point = tuple[float, float]

_ELLIPSE_POINTS = 32


@dataclass(frozen=True)
class Shape:
    """An object. Its `parts` are its mask if `is_outline`, and their extent is its box unless it has `corners`.

    An image's shapes with one label and one `group` are one object.
    """

    label: str
    parts: list[list[Point]]
    is_outline: bool = False
    group: object = None
    difficult: bool = False
    crowd: bool = False
    corners: Sequence[float] = ()


@dataclass
class Page:
    """An image's record. `size` is its height and width, or zeros. `split` is set where one file has several.

    `label` is for classification: a class, or a list of tags. `member` is the image, if that is in a shard.
    """

    image: str
    shapes: list[Shape] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    split: str = ""
    label: str | list[str] | None = None
    member: Member | None = None
    notes: Counter[str] = field(default_factory=Counter)


class PageReader:
    """A subclass finds its `files` and reads their `pages`. A faulty record raises a ValueError.

    Attributes:
        notes: what `pages` has left out or chosen, as a phrase with a count for each kind.
        classes: those that the files declare, used or not.
        in_fractions, may_be_corners: as in IndexBuilder.
    """

    in_fractions = may_be_corners = False

    def __init__(self, data: DataFolder) -> None:
        self.data, self.notes, self.classes = data, Counter[str](), set[str]()
        files = self.files()
        self._sources: dict[str, tuple[list[Path], str]] = {}
        # Files that are named as images are those images' own, and are split by their folders.
        self._is_per_image = len(files) > 1 and any(file.stem in self._images for file in files)
        if self._is_per_image:  # with those of their kind that are damaged, or too long to be told by their ends
            folders, alike = {file.parent for file in files}, data.files(files[0].suffix.lower())
            files = sorted({*files, *(each for each in alike if each.parent in folders and each.stem in self._images)})
        for file in files if self._is_per_image else ():
            name = next(filter(role_of, reversed(file.parent.relative_to(data.root).parts)), "all")
            self._sources.setdefault(name, ([], ""))[0].append(file)
        whole = () if self._is_per_image else ((file.stem, file) for file in files)
        for name, file in named_splits(whole, data.root).items():
            inner = self.splits_in(file)
            for split in inner if len(inner) > 1 else [""]:
                # CVAT calls a task that is in no subset `default`.
                own = "train" if split == "default" and "train" not in map(role_of, inner) else split
                self._sources[f"{name}/{own}" if own in self._sources else own or name] = [file], split
        self.splits = {name: Path(os.path.commonpath(files)) for name, (files, _) in self._sources.items()}

    def files(self) -> list[Path]:
        raise NotImplementedError

    def pages(self, file: Path) -> Iterator[Page]:
        raise NotImplementedError

    def splits_in(self, file: Path) -> list[str]:
        """Returns the names that the file's pages have as their `split`."""
        return []

    def read(self, split: str, index: IndexBuilder) -> None:
        files, inner = self._sources[split]
        self.notes.clear()
        used: set[Path] = set()
        for file in files:
            try:
                with index.findings.collecting():
                    for page in (self._placed(each, file) for each in self.pages(file) if inner in ("", each.split)):
                        add_page(page, index)
                        self.notes += page.notes
                        used.update([Path(page.image)] if self._is_per_image else ())
            except (ValueError, OverflowError, msgspec.ValidationError) as error:
                index.error(f"{file}: {str(error).rstrip('.')}.")
        index.in_fractions, index.may_be_corners = self.in_fractions, self.may_be_corners
        index.folder = self.data.root if self._is_per_image else None
        for name in self.classes:
            index.add_class(name)
        index.sort_classes()
        for text, count in self.notes.items():
            index.repair(f"{self.splits[split]}: {count} {text}.")
        if self._is_per_image and (unlabelled := self._unlabelled(used)):
            index.repair(
                f"{self.splits[split]}: {len(unlabelled)} images have no file of labels, and were left out: "
                f"{some_of(unlabelled)}."
            )

    def leave_out(self, kind: str, known: Collection[str], page: Page) -> None:
        """Counts a shape that has no box. One of a kind that is not `known` may have one, so it is a fault."""
        if kind not in known:
            raise ValueError(f"a shape is of the kind {kind!r}, which is not read")
        page.notes[f"shapes of the kind {kind!r} have no box, and were left out"] += 1

    def sniff(self, suffixes: Sequence[str], *marks: bytes) -> list[Path]:
        """Returns the files with those suffixes that have all the marks near their start or their end."""
        samples = ((file, self.data.sample(file)) for file in self.data.files(*suffixes))
        return [file for file, sample in samples if all(mark in sample for mark in marks)]

    def read_json(self, file: Path, kind: Any) -> Any:
        if self.data.watch(file) > limits.PAGE_BYTES and self._is_per_image:
            raise UserError(f"{file} is larger than {limits.PAGE_BYTES:,} bytes, the limit for one image's labels.")
        return msgspec.convert(read_json(file), kind, strict=False)

    def image_named(self, stem: str, file: Path) -> str | None:
        """Returns the path from the root of the image with that stem. Of several, it is the one nearest to `file`."""
        own = file.parent.relative_to(self.data.root).parts

        def nearness(image: Path) -> tuple[bool, int]:
            return image.parent.parts == own, len(set(own) & set(image.parent.parts))

        images = sorted(self._images.get(stem, ()), key=nearness, reverse=True)
        if len(images) > 1 and nearness(images[0]) == nearness(images[1]):
            raise ValueError(f"it could be for {images[0]} or for {images[1]}. Rename one of them")
        return images[0].as_posix() if images else None

    @functools.cached_property
    def _images(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for folder, listing in self.data.walk(self.data.root):
            for name in listing.images:
                images[os.path.splitext(name)[0]].append(folder.relative_to(self.data.root) / name)
        return images

    def _placed(self, page: Page, file: Path) -> Page:
        """An image's own file goes by its name, since the name that it records goes stale on renaming."""
        if self._is_per_image:
            beside = (file.parent.relative_to(self.data.root) / page.image.replace("\\", "/")).as_posix()
            is_right = Path(beside).stem == file.stem and Path(beside) in self._images.get(file.stem, ())
            page.image = beside if is_right else self.image_named(file.stem, file) or beside
        return page

    def _unlabelled(self, used: set[Path]) -> list[str]:
        folders = {image.parent for image in used}
        return [
            each.name for same in self._images.values() for each in same if each.parent in folders and each not in used
        ]


def add_page(page: Page, index: IndexBuilder) -> None:
    index.add_image(page.member or page.image, page.label, [side if 0 < side < 2**30 else 0 for side in page.size])
    for each in _merged(page.shapes):
        xs, ys = zip(*(point for part in each.parts for point in part), strict=True)
        outline = [[value for point in part for value in point] for part in each.parts if each.is_outline]
        box = each.corners or (min(xs), min(ys), max(xs), max(ys))
        index.add_object(each.label, box, outline, difficult=each.difficult, crowd=each.crowd)


def shape(label: object, points: Iterable[Point], is_outline: bool = False, **details: Any) -> Shape:
    points = list(points)
    if not (name := "" if label is None else class_name(label)):
        raise ValueError("a shape has no label. Give it one, or delete it")
    if not points or not math.isfinite(sum(map(sum, points))):
        raise ValueError(f"a shape of {name!r} has no points, or some that are not finite")
    return Shape(name, [points], is_outline, **details)


def rectangle(x1: float, y1: float, x2: float, y2: float) -> list[Point]:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def ellipse(x: float, y: float, across: float, down: float) -> list[Point]:
    """Returns a polygon, from a centre and two radii."""
    angles = (2 * math.pi * number / _ELLIPSE_POINTS for number in range(_ELLIPSE_POINTS))
    return [(x + across * math.cos(angle), y + down * math.sin(angle)) for angle in angles]


def turned(points: list[Point], degrees: float, about: Point) -> list[Point]:
    """Returns the points turned clockwise, as an image is shown."""
    if not degrees:
        return points
    cos, sin, (x0, y0) = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), about
    return [(x0 + (x - x0) * cos - (y - y0) * sin, y0 + (x - x0) * sin + (y - y0) * cos) for x, y in points]


def _merged(shapes: list[Shape]) -> list[Shape]:
    objects: dict[object, Shape] = {}
    for number, each in enumerate(shapes):
        key = number if each.group is None else (each.label, each.group)
        if (first := objects.setdefault(key, each)) is not each:
            # A box that is grouped with an outline only repeats it.
            is_outline = first.is_outline or each.is_outline
            parts = [part for one in (first, each) if one.is_outline == is_outline for part in one.parts]
            objects[key] = Shape(each.label, parts, is_outline)
    return list(objects.values())
