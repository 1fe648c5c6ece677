"""The builder to which a reader adds a split's images and objects."""

import math
import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from framework.annotations.boxes import from_corners
from framework.annotations.findings import Findings
from framework.annotations.index import Index, PackedBytes, Shapes, pack_ids, pack_names
from framework.annotations.masks import pack_mask
from framework.annotations.object_fields import FieldCollector
from framework.annotations.packs import Member
from framework.annotations.readers.coco.fields import class_name
from framework.errors import UserError


@dataclass(frozen=True)
class Wanted:
    """Says which parts of a split's annotations to read.

    Attributes:
        shapes: read the objects' geometry, and not only their classes.
        masks, keypoints: read those too.
        crowd_as_instances: treat crowd regions as ordinary objects.
        images: the folder of images, if the user has named one.
        contours: the `masks` are wanted only for the points round each object. One with no mask gets its box's corners.
        fields: the names of the objects' further fields to read.
    """

    shapes: bool = True
    masks: bool = False
    keypoints: bool = False
    crowd_as_instances: bool = False
    images: Path | None = None
    contours: bool = False
    fields: tuple[str, ...] = ()


class IndexBuilder:
    """Builds an `Index` from a split's images, added one by one, each followed by its objects.

    Attributes:
        folder: what the images' paths are relative to. If it stays None, the folder is searched for.
        in_fractions: coordinates are fractions of the image's width and height, not pixels.
        may_be_corners: the boxes were read as x, y, width, height, but some files of this format store corners.
        declares_classes: as in `Index`. `add_class` sets it.
    """

    def __init__(self, source: Path, root: Path, wanted: Wanted, findings: Findings) -> None:
        self.source, self.wanted, self.findings = source, wanted, findings
        self.folder: Path | None = None
        self.in_fractions = self.may_be_corners = self.declares_classes = False
        self.keypoint_names: tuple[str, ...] = ()
        self._root = root
        self._ids: dict[str, int] = {}
        self._files: list[str] = []
        self._image_ids: list[str | None] = []
        self._sizes, self._starts, self._labels = array("i"), array("q"), array("q")
        self._corners, self._keypoints, self._difficult = array("d"), array("d"), array("b")
        self._crowd = array("b")
        self._masks: list[bytes] = []
        self._fields = FieldCollector(wanted.fields)
        self._packs: dict[str, int] = {}
        self._spans = array("q")
        self._has_tags = False

    def add_class(self, name: str, category_id: int | None = None) -> int:
        """Declares a class and returns its id. By default, ids count from 1 in order of first mention."""
        self.declares_classes = True
        return self._ids.setdefault(class_name(name), len(self._ids) + 1 if category_id is None else category_id)

    def add_image(
        self,
        file: Path | str | Member,
        label: str | list[str] | None = None,
        size: Sequence[int] = (0, 0),
        image_id: str | None = None,
    ) -> None:
        """Adds an image.

        Args:
            file: a path, a name to search for, or an image inside a shard.
            label: for classification, a class name or a list of tags.
            size: the height and width that the annotations record, or zeros.
            image_id: the id to use in results. The default is the file's stem, or its path if stems repeat.
        """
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
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds an object to the image that was added last.

        Args:
            label: its class name.
            box: x1, y1, x2, y2.
            polygon: x, y of each point, or a list of such lists for a mask in several parts.
            keypoints: x, y and COCO's visibility flag for each keypoint.
            difficult, crowd: as in `Shapes`.
            fields: its further fields by name, each a flag, a number or text. Only those that are wanted are kept.
        """
        if not self._files or len(box) != 4 or not math.isfinite(sum(box)):
            raise UserError(f"{self.source}: an object comes after its image, with four finite numbers, not {box}.")
        try:
            self._fields.add(fields or {})
        except ValueError as error:
            raise UserError(f"{self.source}: an object of {self._files[-1]} {error}") from None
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
        """Renumbers the classes from 1: those in `first` in that order, then the rest in natural order."""
        ordered = dict.fromkeys([*map(class_name, first), *in_natural_order(set(self._ids))])
        ids = {name: number for number, name in enumerate(ordered, 1)}
        renumbered = {old: ids[name] for name, old in self._ids.items()}
        self._ids, self._labels = ids, array("q", map(renumbered.__getitem__, self._labels))

    def repair(self, text: str) -> None:
        """Reports a repair as a warning. Call it once for each kind of repair, with a count in the text."""
        self.findings.repair(text)

    def error(self, text: str) -> None:
        """Reports an error. Reading goes on, but training will not start."""
        self.findings.error(text)

    def finish(self, has_shapes: bool) -> Index:
        """Returns the index. `has_shapes` says whether the reader adds objects, as opposed to image labels."""
        count = len(self._labels)
        if not self._files:
            # An earlier error is the cause, and raising it again adds no second one.
            raise UserError(next(iter(self.findings.errors()), f"{self.source} lists no images."))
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
            fields=self._fields.finish(),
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
            declares_classes=self.declares_classes,
        )

    def _id_of(self, label: str) -> int:
        return self._ids[label] if label in self._ids else self._ids.setdefault(class_name(label), len(self._ids) + 1)


def in_natural_order(names: set[str]) -> list[str]:
    """Sorts names alphabetically, or by value if all are numbers, so that `10` comes after `9`."""
    if all(name.isascii() and name.isdecimal() and len(name) < 100 for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
