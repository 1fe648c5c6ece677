"""The index: a split's images and annotations, packed into a few flat arrays.

A list of Python objects would be copied, page by page, into every forked worker, because reading an object writes its
reference count.
"""

import io
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framework.annotations.packs import Member

ImageId = int | str


class PackedBytes:
    """A list of byte strings stored in one buffer. Item i is `buffer[starts[i] : starts[i + 1]]`."""

    def __init__(self, items: Iterable[bytes]) -> None:
        # Written one at a time: a million small objects, once freed, would stay in the process's heap.
        joined = io.BytesIO()
        self.starts = np.fromiter(itertools.chain([0], map(joined.write, items)), np.int64).cumsum()
        self.buffer = joined.getvalue()

    @classmethod
    def of(cls, buffer: bytes, starts: NDArray[np.int64]) -> "PackedBytes":
        packed = cls(())
        packed.buffer, packed.starts = buffer, starts
        return packed

    def take(self, rows: NDArray[np.intp]) -> "PackedBytes":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        spans = zip(self.starts[rows].tolist(), self.starts[rows + 1].tolist(), strict=True)
        return PackedBytes(self.buffer[start:end] for start, end in spans)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, position: int) -> bytes:
        position = range(len(self))[position]
        return self.buffer[self.starts[position] : self.starts[position + 1]]


@dataclass(frozen=True)
class FieldTable:
    """The F further fields of M objects, as text.

    Attributes:
        cells: (M, F), each value's position in `texts`, or -1 where an object has none.
        found: the names of all the fields that the source has, whether or not they were read.
    """

    names: list[str]
    cells: NDArray[np.int32]
    texts: PackedBytes
    found: list[str]

    def take(self, rows: NDArray[np.intp]) -> "FieldTable":
        return replace(self, cells=self.cells[rows])

    def column(self, name: str) -> tuple[list[str], NDArray[np.intp]]:
        """Returns a field's distinct values, and (M,) the position of each object's among those, or -1."""
        cells = self.cells[:, self.names.index(name)]
        used = np.unique(cells[cells >= 0])
        texts = [self.texts[place].decode(errors="surrogatepass") for place in used.tolist()]
        return texts, np.where(cells >= 0, np.searchsorted(used, cells), -1)


@dataclass(frozen=True)
class Shapes:
    """The geometry of M objects, in pixels.

    Attributes:
        boxes: (M, 4), as x, y, width, height, not clipped to the image. float64, so that scores equal pycocotools'.
        areas: (M,), by which evaluation sorts objects into small, medium and large.
        crowd: (M,), regions that are left out of training and that any number of detections may match.
        difficult: (M,), objects that are trained on but ignored in scoring.
        masks: each as `masks.pack_mask` returns it, or None if masks were not requested.
        keypoints: (M, K, 3), as x, y and COCO's visibility flag, or None if keypoints were not requested.
        fields: the objects' further fields, or None if none were requested.
    """

    boxes: NDArray[np.float64]
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    masks: PackedBytes | None = None
    keypoints: NDArray[np.float64] | None = None
    keypoint_names: tuple[str, ...] = ()
    fields: FieldTable | None = None

    def take(self, rows: NDArray[np.intp]) -> "Shapes":
        return Shapes(
            self.boxes[rows],
            self.areas[rows],
            self.crowd[rows],
            self.difficult[rows],
            None if self.masks is None else self.masks.take(rows),
            None if self.keypoints is None else self.keypoints[rows],
            self.keypoint_names,
            self.fields and self.fields.take(rows),
        )


@dataclass(frozen=True)
class Index:
    """The N images and M objects of one split. An image's `position` is its number, from 0.

    Attributes:
        source: the annotation file or folder, which messages name.
        folder: what `files` are relative to, or None if the images are not available.
        image_ids: the source's own ids, each encoded as JSON so that a number stays a number.
        sizes: (N, 2), each image's recorded height and width, or zeros.
        starts: (N + 1,). Image i has objects `starts[i]` up to `starts[i + 1]`, in the order of the source.
        category_ids: (M,), the source's own ids. For classification, each label of an image counts as an object.
        categories: the name of each category id that the source declares.
        headings: the ids of categories that are not classes, but only the supercategory of all the others.
        shapes: the objects' geometry, or None if only their categories were read.
        signatures: (N,), a number that identical files share. The hold-out by name finds copies by it.
        damaged: the positions of the images whose headers cannot be read.
        deep: the positions of the images with more than 8 bits a channel.
        bands: (N,), each image's number of bands without its alpha, or 0 for a grey or colour image.
        checked: for LVIS, each image's absent and not exhaustively annotated category ids, as JSON.
        packs: the files that contain the images, if the images are in shards.
        spans: (N, 4) with `packs`: each image's pack number, offset, length and content hash.
        had_corners: the source stored boxes as two corners, in a format that usually has x, y, width, height.
        declares_classes: the source lists its classes. Otherwise they are known only from the labels that it has.
        rereadings: the items of `Findings.rereadings`.
        digest: a hash of the file names, sizes, classes and objects.
    """

    source: Path
    folder: Path | None
    files: PackedBytes
    image_ids: PackedBytes
    sizes: NDArray[np.int32]
    starts: NDArray[np.int64]
    category_ids: NDArray[np.int64]
    categories: dict[int, str]
    headings: frozenset[int] = frozenset()
    shapes: Shapes | None = None
    signatures: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    damaged: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    deep: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    bands: NDArray[np.int16] = field(default_factory=lambda: np.zeros(0, np.int16))
    checked: PackedBytes | None = None
    packs: Sequence[str] = ()
    spans: NDArray[np.int64] | None = None
    had_corners: bool = False
    declares_classes: bool = True
    rereadings: Sequence[tuple[str, int]] = ()
    digest: str = ""

    def __len__(self) -> int:
        return len(self.files)

    def name(self, position: int) -> str:
        return os.fsdecode(self.files[position])

    def path(self, position: int) -> Path | Member:
        if self.spans is None:
            return (self.folder or Path()) / self.name(position)
        pack, *place = self.spans[position].tolist()
        return Member(os.path.join(self.folder or "", self.name(position)), self.packs[pack], *place)

    def images_without_one_label(self) -> NDArray[np.intp]:
        """Returns the positions of the images that have several labels or none."""
        return np.flatnonzero(np.diff(self.starts) != 1)

    def image_id(self, position: int) -> ImageId:
        return json.loads(self.image_ids[position])

    def size(self, position: int) -> tuple[int, int] | None:
        height, width = self.sizes[position].tolist()
        return (height, width) if height and width else None

    def rows(self, position: int) -> slice:
        """Returns the slice of the per-object arrays that belongs to one image."""
        return slice(*self.starts[position : position + 2].tolist())

    def owners(self) -> NDArray[np.intp]:
        """Returns (M,), the position of each object's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def select_objects(self, kept: NDArray[np.bool_]) -> "Index":
        """Returns a copy with only the objects for which the (M,) mask `kept` is true."""
        rows = np.flatnonzero(kept)
        return replace(
            self,
            starts=starts_of(self.owners()[rows], len(self)),
            category_ids=self.category_ids[rows],
            shapes=self.shapes and self.shapes.take(rows),
        )

    def of_images(self, positions: NDArray[np.intp]) -> "Index":
        """Returns a copy with only the images at `positions`, which must be in ascending order."""
        objects = self.select_objects(np.isin(self.owners(), positions))
        return replace(
            objects,
            files=self.files.take(positions),
            image_ids=self.image_ids.take(positions),
            sizes=self.sizes[positions],
            starts=np.append(objects.starts[positions], objects.starts[-1]),
            signatures=self.signatures[positions],
            damaged=np.flatnonzero(np.isin(positions, self.damaged)),
            deep=np.flatnonzero(np.isin(positions, self.deep)),
            bands=self.bands[positions],
            checked=self.checked and self.checked.take(positions),
            spans=None if self.spans is None else self.spans[positions],
        )


def starts_of(owners: NDArray[np.intp], images: int) -> NDArray[np.int64]:
    """Computes `Index.starts` from the position of each object's image."""
    return np.append(0, np.bincount(owners, minlength=images).cumsum())


def pack_names(names: Iterable[str]) -> PackedBytes:
    return PackedBytes(map(os.fsencode, names))


def pack_ids(ids: Iterable[ImageId]) -> PackedBytes:
    return PackedBytes(json.dumps(image_id).encode() for image_id in ids)
