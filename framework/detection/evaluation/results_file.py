"""Scoring a file in COCO's results format against an annotation file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.annotations.findings import Findings
from framework.annotations.ground_truth import GroundTruth
from framework.annotations.keypoints import oks_sigmas
from framework.annotations.masks import as_rle, pack_mask, rle_size
from framework.annotations.readers.coco import fields
from framework.annotations.readers.coco.fields import Record
from framework.annotations.readers.coco.json_file import read_coco
from framework.annotations.readers.coco.shapes import ShapeReader
from framework.annotations.repairs import repaired
from framework.detection.evaluation.metrics import FIELD_OF_KIND, Scorer
from framework.detection.evaluation.plain_boxes import PlainBoxes
from framework.errors import UserError, some_of
from framework.runtime.garbage_collector import pause_gc
from framework.runtime.log import logger


def score_file(
    annotations: Path,
    results: Path,
    cap: int | None = None,
    sigmas: Sequence[float] = (),
    crowd_as_instances: bool = False,
) -> dict[str, float | None]:
    """Scores a results file, on each of boxes, masks and keypoints that both files have."""
    with pause_gc():
        return _scored(annotations, results, cap, sigmas, crowd_as_instances)


def _scored(
    annotations: Path, results: Path, cap: int | None, sigmas: Sequence[float], crowd_as_instances: bool
) -> dict[str, float | None]:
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
    names = truth.shapes.keypoint_names
    scorer = Scorer(
        truth.classes, truth.label_of, cap, oks_sigmas(names, sigmas, "--sigmas") if "keypoints" in kinds else ()
    )
    if scorer.sigmas:
        logger.info(f"Keypoints are scored with these sigmas, which --sigmas sets: {some_of(scorer.sigmas, 200)}.")

    reader = _Reader(truth, kinds)
    boxes = plain and plain.matched(reader.positions, truth)
    if plain and not boxes:
        records = fields.read_json(results)  # one by one, to name the record that is at fault
    detections: list[Record] = []
    try:
        detections.extend(map(reader.read, records))
    except ValueError as error:
        raise UserError(f"{results}: record {len(detections)} {error}") from None
    truths = [truth.of_image(position, reader.sizes.get(position)) for position in range(len(index))]
    if warning := scorer.crowding([int((~each["iscrowd"]).sum()) for each in truths], kinds[0], "--max-detections"):
        logger.warning(f"{annotations}: {warning}")
    scores: dict[str, float | None] = {}
    for kind in kinds:
        chosen = [record for record in detections if FIELD_OF_KIND[kind] in record]
        if len(chosen) < len(detections):
            logger.warning(f"{results}: {len(detections) - len(chosen)} records have no `{FIELD_OF_KIND[kind]}`.")
        chosen = [record for record in chosen if record["category_id"] in truth.label_of]
        scores |= scorer.score(truths, boxes or _with_common_fields(chosen), kind)
    return scores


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
