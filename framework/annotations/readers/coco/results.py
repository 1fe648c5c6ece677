"""Reads a file in COCO's results format, and the annotation file that it is to be scored against."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.findings import Findings
from framework.annotations.ground_truth import GroundTruth, Truth
from framework.annotations.masks import as_rle, pack_mask, rle_size
from framework.annotations.readers.coco import fields
from framework.annotations.readers.coco.fields import Record
from framework.annotations.readers.coco.json_file import read_coco
from framework.annotations.readers.coco.plain_boxes import PlainBoxes
from framework.annotations.readers.coco.shapes import ShapeReader
from framework.annotations.repairs import repaired
from framework.errors import UserError, some_of
from framework.runtime.log import logger

FIELD_OF_KIND = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


@dataclass(frozen=True)
class CocoResults:
    """Holds a results file's checked detections, and their ground truth.

    Attributes:
        truth: the annotation file's classes and category ids.
        images: each image's ground truth, as evaluators get it.
        detections: the records for each of `keypoints`, `segm` and `bbox` that both files have. Plain boxes are a
            (D, 7) array: the position in `images`, x, y, width, height, the score and the category id.
    """

    truth: GroundTruth
    images: list[Truth]
    detections: dict[str, list[Record] | NDArray[np.float64]]


def read_coco_results(annotations: Path, results: Path, crowd_as_instances: bool = False) -> CocoResults:
    """Reads both files. A record that does not fit the annotations raises a UserError that names it."""
    records = fields.read_json(results, PlainBoxes)
    plain, records = (records, []) if isinstance(records, PlainBoxes) else (None, records)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(
            f"{results} is not in COCO's results format: a list of records, each with image_id, category_id, score, "
            "and a bbox, a segmentation or keypoints."
        )
    kinds = [kind for kind in ("keypoints", "segm", "bbox") if any(_has(record, kind) for record in records)] or [
        "bbox"
    ]
    findings = Findings()
    with findings.collecting():
        index = read_coco(annotations, ShapeReader("segm" in kinds, "keypoints" in kinds), findings)
        truth = GroundTruth(repaired(index, crowd_as_instances, "--crowd-as-instances", findings))
    findings.announce()
    kinds = _annotated(kinds, truth, results)
    reader = _Reader(truth, kinds)
    boxes = plain.matched(reader.positions, truth) if plain else None
    if plain and boxes is None:
        records = fields.read_json(results)  # one by one, to name the record that is at fault
    detections: list[Record] = []
    try:
        detections.extend(map(reader.read, records))
    except ValueError as error:
        raise UserError(f"{results}: record {len(detections)} {error}") from None
    truths = [truth.of_image(position, reader.sizes.get(position)) for position in range(len(index))]
    by_kind: dict[str, list[Record] | NDArray[np.float64]] = {}
    for kind in kinds:
        chosen = [record for record in detections if FIELD_OF_KIND[kind] in record]
        if len(chosen) < len(detections):
            logger.warning(f"{results}: {len(detections) - len(chosen)} records have no `{FIELD_OF_KIND[kind]}`.")
        chosen = [record for record in chosen if record["category_id"] in truth.label_of]
        by_kind[kind] = _with_common_fields(chosen) if boxes is None else boxes
    return CocoResults(truth, truths, by_kind)


def _has(record: Record, kind: str) -> bool:
    return record.get(FIELD_OF_KIND[kind]) not in (None, [], [[]])


def _annotated(kinds: list[str], truth: GroundTruth, results: Path) -> list[str]:
    present = {"bbox": len(truth.labels), "segm": truth.has_masks, "keypoints": truth.has_keypoints}
    lacking = " or ".join(f"`{FIELD_OF_KIND[kind]}`" for kind in kinds if not present[kind])
    problem = f"{truth.index.source} has no annotations with {lacking} to score those of {results} against."
    if not any(present[kind] for kind in kinds):
        raise UserError(problem)
    if lacking:
        logger.warning(problem)
    return [kind for kind in kinds if present[kind]]


def _with_common_fields(records: list[Record]) -> list[Record]:
    """Drops the fields that only some records have, as COCO takes all areas from a field of the first record."""
    partial = [name for name in FIELD_OF_KIND.values() if len({name in record for record in records}) > 1]
    if not partial:
        return records
    return [{name: value for name, value in record.items() if name not in partial} for record in records]


class _Reader:
    """Checks and converts records. `sizes` has the (height, width) of each image that has a detected mask."""

    def __init__(self, truth: GroundTruth, kinds: list[str]) -> None:
        self._truth, self._kinds = truth, kinds
        self.positions = {str(truth.index.image_id(position)): position for position in range(len(truth.index))}
        self.sizes: dict[int, tuple[int, int]] = {}

    def read(self, record: Record) -> Record:
        index = self._truth.index
        image_id = fields.image_id(record, "image_id")
        if str(image_id) not in self.positions:
            raise ValueError(
                f"has image_id {image_id!r}, which {index.source} does not list. Its ids are {some_of(self.positions)}."
            )
        category_id = fields.whole(fields.field(record, "category_id"), "category_id")
        if category_id not in index.categories:
            raise ValueError(
                f"has category_id {category_id}, which {index.source} does not define. Results carry that file's own "
                f"ids, not labels from 0: {some_of(sorted(index.categories), 20)}."
            )
        score = fields.number(fields.field(record, "score"), "score")
        read: dict[str, Any] = {"image_id": image_id, "category_id": category_id, "score": score}
        if _has(record, "bbox"):
            read["bbox"] = fields.numbers(record["bbox"], "bbox", 4)
        elif not (_has(record, "segm") or _has(record, "keypoints")):
            raise ValueError("has no `bbox`, `segmentation` or `keypoints`.")
        if "segm" in self._kinds and (mask := pack_mask(record.get("segmentation"))[0]):
            read["segmentation"] = as_rle(mask, self._size(self.positions[str(image_id)], rle_size(mask)))
        if "keypoints" in self._kinds and _has(record, "keypoints"):
            read["keypoints"] = fields.keypoint_list(record, len(self._truth.shapes.keypoint_names))
        return read

    def _size(self, position: int, own: tuple[int, int] | None) -> tuple[int, int]:
        if position not in self.sizes:
            recorded = self._truth.index.size(position) or next(
                filter(None, map(rle_size, self._truth.packed_masks(position))), None
            )
            self.sizes[position] = recorded or own or self._truth.size(position)
        if own and own != self.sizes[position]:
            raise ValueError(f"has a mask with the height and width {own}, but its image has {self.sizes[position]}.")
        return self.sizes[position]
