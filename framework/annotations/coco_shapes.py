"""Reading the boxes, masks and keypoints of a COCO file's annotations."""

import math
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations import coco_fields as fields
from framework.annotations.coco_fields import Record
from framework.annotations.index import PackedBytes, Shapes
from framework.annotations.keypoints import unnamed
from framework.annotations.masks import extent, pack_mask
from framework.errors import some_of
from framework.log import logger

_NO_BOX: tuple[Any, ...] = (None, [], [0, 0, 0, 0])


class ShapeReader:
    """Collects one file's annotations, in order. Masks and keypoints are read only if they are asked for."""

    def __init__(self, masks: bool = False, keypoints: bool = False) -> None:
        self._wants_masks, self._wants_keypoints = masks, keypoints
        self._keypoint_names: tuple[str, ...] = ()
        self._boxes, self._areas, self._keypoints = array("d"), array("d"), array("d")
        self._crowd: list[bool] = []
        self._masks: list[bytes] = []
        self._short_parts = self._boxes_from_masks = 0

    def on_parsed(self, record: Record) -> Record:
        """Packs or drops each mask as the file is parsed: as Python numbers, COCO's polygons take gigabytes."""
        if "segmentation" in record:
            needed = self._wants_masks or record.get("bbox") in _NO_BOX
            try:
                record["segmentation"] = pack_mask(record["segmentation"] if needed else None)
            except ValueError as error:
                record["segmentation"] = error  # raised in `read`, where the record's place is known
        return record

    def start(self, document: Record) -> None:
        if self._wants_keypoints:
            self._keypoint_names = _keypoint_names(document)

    def read(self, record: Record) -> None:
        segmentation = record.get("segmentation", (b"", 0))
        if isinstance(segmentation, ValueError):
            raise segmentation
        mask, short_parts = segmentation
        self._short_parts += short_parts
        box = record.get("bbox")
        if mask and box in _NO_BOX:
            box = extent(mask)[0]
            self._boxes_from_masks += 1
        if box is None or box == []:
            raise ValueError("has no `bbox`, and no `segmentation` to take one from.")
        self._boxes.extend(fields.numbers(box, "bbox", 4))
        area = record.get("area")
        self._areas.append(math.nan if area in (None, "") else fields.number(area, "area"))
        self._crowd.append(fields.flag(record.get("iscrowd"), "iscrowd"))
        if self._wants_masks:
            self._masks.append(mask)
        if count := len(self._keypoint_names):
            self._keypoints.extend(fields.keypoint_list(record, count) if record.get("keypoints") else [0] * 3 * count)

    def finish(self, rows: NDArray[np.intp], file: Path) -> Shapes:
        """Those of the annotations, in that order. An area that the file does not give is NaN."""
        if self._short_parts:
            logger.warning(f"{file}: {self._short_parts} polygons have under 3 points, and were dropped.")
        if self._boxes_from_masks:
            logger.warning(f"{file}: {self._boxes_from_masks} annotations have no box, and were given their mask's.")
        count = len(self._keypoint_names)
        return Shapes(
            boxes=np.array(self._boxes).reshape(-1, 4)[rows],
            areas=np.array(self._areas)[rows],
            crowd=np.array(self._crowd, dtype=bool)[rows],
            difficult=np.zeros(len(rows), dtype=bool),
            masks=PackedBytes(self._masks[row] for row in rows.tolist()) if self._wants_masks else None,
            keypoints=np.array(self._keypoints).reshape(-1, count, 3)[rows] if count else None,
            keypoint_names=self._keypoint_names,
        )


def _keypoint_names(document: Record) -> tuple[str, ...]:
    """The categories' names for them or, failing those, as many numbers as the first annotation with any has points."""
    declared = {
        tuple(map(str, category["keypoints"])): category["name"]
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
