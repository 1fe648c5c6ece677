"""Reads the boxes, masks and keypoints of a COCO file's annotations."""

import io
import itertools
import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.annotations.boxes import box_polygon, describe_rotated, rotated_extent
from framework.annotations.findings import Findings
from framework.annotations.ground_truth import unnamed
from framework.annotations.index import PackedBytes, Shapes
from framework.annotations.masks import extent, pack_mask
from framework.annotations.object_fields import FieldCollector
from framework.annotations.readers.coco import fields
from framework.annotations.readers.coco.fields import Record
from framework.errors import some_of

_NO_BOX: tuple[Any, ...] = (None, [], [0, 0, 0, 0])


class ShapeReader:
    """Collects the geometry of one file's annotations, in order. Masks and keypoints are read only on request.

    Attributes:
        further: collects the annotations' further fields.
    """

    def __init__(
        self, masks: bool = False, keypoints: bool = False, contours: bool = False, further: Sequence[str] = ()
    ) -> None:
        self.further = FieldCollector(further)
        self._wants_masks, self._wants_keypoints, self._wants_contours = masks, keypoints, contours
        self._keypoint_names: tuple[str, ...] = ()
        self._boxes, self._areas, self._keypoints = array("d"), array("d"), array("d")
        self._crowd: list[bool] = []
        self._ignored: list[int] = []
        self._masks, self._mask_ends = io.BytesIO(), array("q", [0])
        self._short_parts = self._boxes_from_masks = self._rotated = self._from_corners = 0

    def start(self, document: Record) -> None:
        if self._wants_keypoints:
            self._keypoint_names = _keypoint_names(document)

    def read(self, record: Record) -> None:
        """Adds one annotation. A faulty one raises a ValueError and adds nothing."""
        box, mask = record.get("bbox"), b""
        has_corners = fields.has_corners(record) and box not in _NO_BOX
        if self._wants_masks or box in _NO_BOX:
            mask, short_parts = pack_mask(record.get("segmentation"))
            self._short_parts += short_parts
        if mask and box in _NO_BOX:
            box = extent(mask)[0]
            self._boxes_from_masks += 1
        if box is None or box == []:
            raise ValueError("has no `bbox`, and no `segmentation` to take one from.")
        box, area = fields.numbers(box, "bbox", 4), record.get("area")
        if has_corners:
            box[2:] = box[2] - box[0], box[3] - box[1]
        area = math.nan if area is None or area == "" else fields.number(area, "area")
        is_crowd, is_ignored = (fields.flag(record.get(name), name) for name in ("iscrowd", "ignore"))
        degrees = fields.number(_rotation(record), "rotation") % 180
        count = len(self._keypoint_names)
        points = fields.keypoint_list(record, count) if count and record.get("keypoints") else [0.0] * 3 * count
        self.further.add(record)
        self._keypoints.extend(points)
        if degrees and self._wants_contours:
            mask = pack_mask([box_polygon(box, degrees)])[0]
        self._boxes.extend(rotated_extent(box, degrees) if degrees else box)
        self._areas.append(area)
        self._rotated += bool(degrees) and not self._wants_contours
        self._from_corners += has_corners
        if is_ignored and not is_crowd:
            self._ignored.append(len(self._crowd))
        self._crowd.append(is_crowd or is_ignored)
        if self._wants_masks:
            self._add_mask(mask)

    def read_all_fast(self, records: list[Record]) -> bool:
        """Adds all the records, several times faster than `read`, and returns True.

        If any record needs a conversion or a message, it adds nothing and returns False.
        """
        unusual = (each.get("ignore") or each.get("bbox_mode", 1) != 1 or _rotation(each) for each in records)
        if self._keypoint_names or any(unusual):
            return False
        try:
            boxes = fields.column(records, "bbox", Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)])
            areas, crowd = fields.column(records, "area", float), fields.column(records, "iscrowd", Literal[0, 1])
            numbers = np.fromiter(itertools.chain.from_iterable(boxes), np.float64).reshape(-1, 4)
            if not (math.isfinite(sum(areas)) and np.isfinite(numbers).all() and numbers.any(1).all()):
                return False
            for record in records if self._wants_masks else ():
                mask, short_parts = pack_mask(record.get("segmentation"))
                self._short_parts += short_parts
                self._add_mask(mask)
            for record in records if self.further.names else ():
                self.further.add(record)
        except ValueError:
            self.further = FieldCollector(self.further.names)
            self._masks, self._mask_ends, self._short_parts = io.BytesIO(), array("q", [0]), 0
            return False
        self._boxes, self._areas, self._crowd = array("d", numbers.tobytes()), array("d", areas), crowd
        return True

    def _add_mask(self, mask: bytes) -> None:
        self._masks.write(mask)
        self._mask_ends.append(self._masks.tell())

    def finish(self, rows: NDArray[np.intp], file: Path, findings: Findings) -> Shapes:
        """Reports the repairs, and returns the annotations at `rows`, in that order. A missing area is NaN."""
        if self._short_parts:
            findings.repair(f"{file}: {self._short_parts} polygons have under 3 points, and were dropped.")
        if self._boxes_from_masks:
            findings.repair(f"{file}: {self._boxes_from_masks} annotations have no box, and were given their mask's.")
        if self._rotated:
            findings.reread(f"{file}: {describe_rotated(self._rotated)}.", since=4)
        if self._from_corners:
            findings.reread(f"{file}: {self._from_corners} {fields.READ_AS_CORNERS}.")
        if self._ignored:
            findings.reread(
                f"{file}: {len(self._ignored)} annotations are marked `ignore`, and count as crowd regions.", since=4
            )
        count, table = len(self._keypoint_names), self.further.finish()
        masks = PackedBytes.of(self._masks.getvalue(), np.array(self._mask_ends))
        self._masks.close()
        return Shapes(
            boxes=np.array(self._boxes).reshape(-1, 4)[rows],
            areas=np.array(self._areas)[rows],
            crowd=np.array(self._crowd, dtype=bool)[rows],
            difficult=np.isin(rows, self._ignored),
            masks=masks.take(rows) if self._wants_masks else None,
            keypoints=np.array(self._keypoints).reshape(-1, count, 3)[rows] if count else None,
            keypoint_names=self._keypoint_names,
            fields=table and table.take(rows),
        )


def _rotation(record: Record) -> Any:
    """Returns the rotation in degrees that CVAT writes for a rotated box, or 0."""
    attributes = record.get("attributes")
    return (isinstance(attributes, dict) and attributes.get("rotation")) or 0


def _keypoint_names(document: Record) -> tuple[str, ...]:
    """Returns the keypoint names that the categories declare, or else numbers for the first annotation's points."""
    declared = {
        tuple(map(str, category["keypoints"])): category.get("name")
        for category in document["categories"]
        if category.get("keypoints") and isinstance(category["keypoints"], list)
    }
    if len(declared) > 1:
        raise ValueError(
            f"the categories {some_of(declared.values())} have different keypoints, but a model predicts one set. "
            "Give them all the same list, with a flag of 0 for the points that an object lacks."
        )
    if declared:
        return next(iter(declared))
    annotations: Any = document.get("annotations")
    for record in annotations if isinstance(annotations, list) else ():
        if isinstance(record, dict) and record.get("keypoints") and isinstance(points := record["keypoints"], list):
            return unnamed(len(points) if isinstance(points[0], list) else -(-len(points) // 3))
    return ()
