"""What a reader fills."""

import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from framework.annotations.boxes import from_corners
from framework.annotations.findings import Findings
from framework.annotations.index import Index, PackedBytes, Shapes, pack_ids, pack_names
from framework.annotations.masks import pack_mask
from framework.annotations.packs import Member
from framework.annotations.readers.coco.fields import class_name
from framework.errors import UserError


@dataclass(frozen=True)
class Wanted:
    """What of a split is to be read, and how. `images` is their folder, where the user has named it."""

    shapes: bool = True
    masks: bool = False
    keypoints: bool = False
    crowd_as_instances: bool = False
    images: Path | None = None


class IndexBuilder:
    """Takes a split's images one after another, each followed by its objects.

    Attributes:
        folder: what the images' paths are relative to. None has it looked for.
        in_fractions: coordinates are shares of the image's width and height, and not pixels.
        may_be_corners: boxes were taken for x, y, width and height, in a format that has corners under the same name.
    """

    def __init__(self, source: Path, root: Path, wanted: Wanted, findings: Findings) -> None:
        self.source, self.wanted, self.findings = source, wanted, findings
        self.folder: Path | None = None
        self.in_fractions = self.may_be_corners = False
        self.keypoint_names: tuple[str, ...] = ()
        self._root = root
        self._ids: dict[str, int] = {}
        self._files: list[str] = []
        self._image_ids: list[str | None] = []
        self._sizes, self._starts, self._labels = array("i"), array("q"), array("q")
        self._corners, self._keypoints, self._difficult = array("d"), array("d"), array("b")
        self._crowd = array("b")
        self._masks: list[bytes] = []
        self._packs: dict[str, int] = {}
        self._spans = array("q")
        self._has_tags = False

    def add_class(self, name: str, category_id: int | None = None) -> int:
        """Classes are numbered in the order in which they are added or first used."""
        return self._ids.setdefault(class_name(name), len(self._ids) + 1 if category_id is None else category_id)

    def add_image(
        self,
        file: Path | str | Member,
        label: str | list[str] | None = None,
        size: Sequence[int] = (0, 0),
        image_id: str | None = None,
    ) -> None:
        """`label` is for classification: a class, or a list of tags. `size` is a recorded height and width."""
        if isinstance(file, Member):
            pack = self._packs.setdefault(file.pack, len(self._packs))
            self._spans.extend((pack, file.offset, file.length, file.content_hash))
            self.folder, file = self._root, file.name
        is_found = isinstance(file, Path) and (file.is_absolute() or file.is_relative_to(self._root))
        if is_found:
            self.folder = self.folder or self._root
        self._files.append(os.path.relpath(file, self.folder) if is_found else os.fspath(file))
        self._image_ids.append(image_id)
        self._sizes.extend(size)
        self._starts.append(len(self._labels))
        if isinstance(label, list):
            self._has_tags = True
            self._labels.extend(dict.fromkeys(map(self._id_of, label)))
        elif label is not None:
            self._labels.append(self._id_of(label))

    def add_object(
        self,
        label: str,
        box: Sequence[float],
        polygon: Sequence[float] | Sequence[list[float]] = (),
        keypoints: Sequence[float] = (),
        difficult: bool = False,
        crowd: bool = False,
    ) -> None:
        """Adds it to the last image.

        `box` is x1, y1, x2, y2. `polygon` is x and y of each point, or a list of such parts. `keypoints` adds a flag.
        """
        if not self._files or len(box) != 4 or not math.isfinite(sum(box)):
            raise UserError(f"{self.source}: an object comes after its image, with four finite numbers, not {box}.")
        self._labels.append(self._id_of(label))
        self._corners.extend(box)
        self._difficult.append(difficult)
        self._crowd.append(crowd)
        if self.wanted.masks:
            has_parts = len(polygon) and isinstance(polygon[0], list)
            self._masks.append(pack_mask(list(polygon) if has_parts else [list(polygon)])[0])
        if self.wanted.keypoints:
            self._keypoints.extend(keypoints or [0] * 3 * len(self.keypoint_names))

    def sort_classes(self, first: Sequence[str] = ()) -> None:
        """Numbers the classes from 1: those of `first` in its order, and then the others in their natural one."""
        ordered = dict.fromkeys([*map(class_name, first), *in_natural_order(set(self._ids))])
        ids = {name: number for number, name in enumerate(ordered, 1)}
        renumbered = {old: ids[name] for name, old in self._ids.items()}
        self._ids, self._labels = ids, array("q", map(renumbered.__getitem__, self._labels))

    def repair(self, text: str) -> None:
        """One line for a kind of repair, with how many there were."""
        self.findings.repair(text)

    def error(self, text: str) -> None:
        """Reading goes on, and training will not start."""
        self.findings.error(text)

    def finish(self, has_shapes: bool) -> Index:
        count = len(self._labels)
        if not self._files:
            raise UserError(f"{self.source} lists no images.")
        has_labels = self._has_tags or count == len(self._files)
        if len(self._difficult) != count * has_shapes or not (has_shapes or has_labels):
            raise UserError(f"{self.source}: a reader gives every image a label, or else, for detection, none.")
        stems = [os.path.splitext(os.path.basename(file))[0] for file in self._files]
        fallback = stems if len(set(stems)) == len(stems) else self._files
        has_keypoints = self.wanted.keypoints and self.keypoint_names
        shapes = Shapes(
            boxes=from_corners(np.array(self._corners).reshape(-1, 4)),
            areas=np.full(count, np.nan),
            crowd=np.array(self._crowd, dtype=bool),
            difficult=np.array(self._difficult, dtype=bool),
            masks=PackedBytes(self._masks) if self.wanted.masks else None,
            keypoints=np.array(self._keypoints).reshape(-1, len(self.keypoint_names), 3) if has_keypoints else None,
            keypoint_names=self.keypoint_names if has_keypoints else (),
        )
        return Index(
            source=self.source,
            folder=self.folder,
            files=pack_names(self._files),
            image_ids=pack_ids(given or other for given, other in zip(self._image_ids, fallback, strict=True)),
            sizes=np.array(self._sizes, dtype=np.int32).reshape(-1, 2),
            starts=np.array([*self._starts, count], dtype=np.int64),
            category_ids=np.array(self._labels, dtype=np.int64),
            categories={category_id: name for name, category_id in self._ids.items()},
            shapes=shapes if has_shapes and self.wanted.shapes else None,
            packs=list(self._packs),
            spans=np.array(self._spans, dtype=np.int64).reshape(-1, 4) if self._packs else None,
        )

    def _id_of(self, label: str) -> int:
        return self._ids[label] if label in self._ids else self.add_class(label)


def in_natural_order(names: set[str]) -> list[str]:
    """Classes that are all numbers go by their values, so that the class `10` of eleven has the label 10."""
    if all(name.isascii() and name.isdecimal() and len(name) < 100 for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
