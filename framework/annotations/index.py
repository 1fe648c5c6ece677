"""The packed index that a dataset's reader produces.

It is a few flat arrays. A list of Python objects would be copied, page by page, into every forked worker,
because reading an object writes its reference count.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ImageId = int | str


class PackedBytes:
    """Byte strings in one buffer."""

    def __init__(self, items: Iterable[bytes]) -> None:
        listed = list(items)
        self.buffer = b"".join(listed)
        self.starts = np.cumsum([0, *map(len, listed)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, position: int) -> bytes:
        position = range(len(self))[position]
        return self.buffer[self.starts[position] : self.starts[position + 1]]


@dataclass(frozen=True)
class Shapes:
    """Where M objects are, in pixels.

    Attributes:
        boxes: (M, 4), as x, y, width and height, and not clipped. Doubles, so that scores equal COCO's own.
        areas: (M,), which sort objects into small, medium and large.
        crowd: (M,), regions that are left out of training and that any number of detections may match.
        difficult: (M,), objects that are trained on, and ignored in scoring.
        masks: each as `masks.pack_mask` gives it, or None if they were not asked for.
        keypoints: (M, K, 3), as x, y and COCO's visibility flag, or None likewise.
    """

    boxes: NDArray[np.float64]
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    masks: PackedBytes | None = None
    keypoints: NDArray[np.float64] | None = None
    keypoint_names: tuple[str, ...] = ()

    def take(self, rows: NDArray[np.intp]) -> "Shapes":
        return Shapes(
            self.boxes[rows],
            self.areas[rows],
            self.crowd[rows],
            self.difficult[rows],
            None if self.masks is None else PackedBytes(map(self.masks.__getitem__, rows.tolist())),
            None if self.keypoints is None else self.keypoints[rows],
            self.keypoint_names,
        )


@dataclass(frozen=True)
class Index:
    """N images and their M objects.

    Attributes:
        source: the file that messages name.
        folder: what `files` are relative to, or None where the images are not at hand.
        image_ids: the source's own, each as JSON, so that a number stays a number.
        sizes: (N, 2), each image's height and width as recorded, or zeros.
        starts: (N + 1,). Image i has objects `starts[i]` up to `starts[i + 1]`, in the order of the source.
        category_ids: (M,), the source's own ids.
        categories: the name of each id that the source declares.
        headings: those of them that are no class, but only the parent of all the others.
        shapes: None where only the objects' categories were asked for.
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

    def __len__(self) -> int:
        return len(self.files)

    def name(self, position: int) -> str:
        return os.fsdecode(self.files[position])

    def path(self, position: int) -> Path:
        return (self.folder or Path()) / self.name(position)

    def image_id(self, position: int) -> ImageId:
        return json.loads(self.image_ids[position])

    def size(self, position: int) -> tuple[int, int] | None:
        height, width = self.sizes[position].tolist()
        return (height, width) if height and width else None

    def rows(self, position: int) -> slice:
        """An image's objects."""
        return slice(*self.starts[position : position + 2].tolist())

    def owners(self) -> NDArray[np.intp]:
        """(M,), each object's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def keeping(self, kept: NDArray[np.bool_]) -> "Index":
        """With only those objects."""
        rows = np.flatnonzero(kept)
        return replace(
            self,
            starts=starts_of(self.owners()[rows], len(self)),
            category_ids=self.category_ids[rows],
            shapes=self.shapes and self.shapes.take(rows),
        )


def starts_of(owners: NDArray[np.intp], images: int) -> NDArray[np.int64]:
    """`Index.starts`, from each object's image."""
    return np.cumsum([0, *np.bincount(owners, minlength=images)], dtype=np.int64)


def pack_names(names: Iterable[str]) -> PackedBytes:
    return PackedBytes(map(os.fsencode, names))


def pack_ids(ids: Iterable[ImageId]) -> PackedBytes:
    return PackedBytes(json.dumps(image_id).encode() for image_id in ids)
