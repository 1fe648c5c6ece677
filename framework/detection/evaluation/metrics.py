"""COCO's metrics, from ground truth and detections in COCO's results format.

hotcoco does the matching, and the tests hold it to pycocotools.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from framework import rle

from ..data.targets import CHECKED_LABELS, Truth

Record = dict[str, Any]  # a detection or an annotation, as COCO's files have it

_LVIS_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")
_COCO_CAPS = {"bbox": 100, "segm": 100, "keypoints": 20}
_OVERLAPS = {"": slice(None), "50": slice(0, 1), "75": slice(5, 6)}  # among 0.50, 0.55, ..., 0.95
_IGNORED_AREA = -1.0  # in no range of sizes, so a detection on such an object counts neither way


@dataclass(frozen=True)
class Scorer:
    """Scores detections against the objects of a fixed list of classes.

    Attributes:
        label_of: the label of each category id that detections may have.
        cap: the most detections that count, for each image and class. None is COCO's: 100, and 20 for keypoints.
        sigmas: each keypoint's tolerance.
    """

    classes: Sequence[str]
    label_of: Mapping[int, int]
    cap: int | None = None
    sigmas: Sequence[float] = ()

    def names(self, kind: str) -> list[str]:
        return [f"{kind}/{name}" for name in (*self._cells(kind), *(f"AP-{name}" for name in self.classes))]

    def score(
        self, truths: Sequence[Truth], detections: Sequence[Record] | NDArray[np.float64], kind: str
    ) -> dict[str, float | None]:
        """Returns the metrics in percent. A class or a size with no objects is None.

        Boxes may be a (D, 7) array: the position in `truths`, x, y, width, height, the score and the category id.
        """
        # Equal scores are ranked by their images' ids, as pycocotools does.
        ordered = sorted(truths, key=lambda truth: (isinstance(truth["image_id"], str), truth["image_id"]))
        numbers = {str(truth["image_id"]): number for number, truth in enumerate(ordered)}
        ground_truth = hotcoco.COCO(_document(ordered, len(self.classes), kind))
        renumbered: Any
        if isinstance(detections, np.ndarray) or kind == "bbox":
            found = detections if isinstance(detections, np.ndarray) else _as_columns(detections, truths)
            renumbered = self._table(found, np.array([numbers[str(truth["image_id"])] for truth in truths]))
        else:
            renumbered = [
                each | {"image_id": numbers[str(each["image_id"])], "category_id": self.label_of[each["category_id"]]}
                for each in detections
            ]
        is_federated = CHECKED_LABELS[0] in ordered[0] and kind != "keypoints"
        evaluation = hotcoco.COCOeval(ground_truth, ground_truth.load_res(renumbered), kind, lvis_style=is_federated)
        evaluation.params.max_dets = self._caps(kind)
        if kind == "keypoints":
            evaluation.params.kpt_oks_sigmas = list(self.sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        arrays = evaluation.eval
        assert arrays is not None
        values = [_mean(arrays[array][cell]) for array, cell in self._cells(kind).values()]
        values += [_mean(arrays["precision"][:, :, label, 0, -1]) for label in range(len(self.classes))]
        return dict(zip(self.names(kind), values, strict=True))

    def crowding(self, counts: Sequence[int], kind: str, setting: str) -> str | None:
        """Returns a warning if an image has more objects than the cap. `setting` is how the user raises that."""
        cap = self._caps(kind)[-1]
        if over := sum(count > cap for count in counts):
            return (
                f"{over} images have more than {cap} objects, up to {max(counts)}, but {kind} scores count {cap} "
                f"detections at most. Raise {setting} to count more."
            )
        return None

    def _table(self, found: NDArray[np.float64], numbers: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns (D, 7) detections with their images' `numbers`, and with labels for their category ids."""
        ids, labels = np.array(sorted(self.label_of.items()), dtype=np.int64).reshape(-1, 2).T
        return np.column_stack(
            [numbers[found[:, 0].astype(np.int64)], found[:, 1:6], labels[np.searchsorted(ids, found[:, 6])]]
        )

    def _caps(self, kind: str) -> list[int]:
        cap = self.cap or _COCO_CAPS.get(kind, _COCO_CAPS["bbox"])
        return [cap] if kind == "keypoints" else [*(fewer for fewer in (1, 10) if fewer < cap), cap]

    def _cells(self, kind: str) -> dict[str, tuple[str, tuple[Any, ...]]]:
        """Returns each metric's part of COCO's arrays, which run over overlaps, (recalls,) classes, sizes and caps."""
        sizes = dict(enumerate("ml" if kind == "keypoints" else "sml", 1))
        by_overlap = {name: (overlaps, ..., 0, -1) for name, overlaps in _OVERLAPS.items()}
        by_size = {name: (..., place, -1) for place, name in sizes.items()}
        by_cap = {str(cap): (..., 0, place) for place, cap in enumerate(self._caps(kind))}
        recalls: dict[str, tuple[Any, ...]] = {**(by_overlap if kind == "keypoints" else by_cap), **by_size}
        return {f"AP{name}": ("precision", cell) for name, cell in {**by_overlap, **by_size}.items()} | {
            f"AR{name}": ("recall", cell) for name, cell in recalls.items()
        }


def _as_columns(records: Sequence[Record], truths: Sequence[Truth]) -> NDArray[np.float64]:
    positions = {str(truth["image_id"]): position for position, truth in enumerate(truths)}
    rows = ((positions[str(each["image_id"])], *each["bbox"], each["score"], each["category_id"]) for each in records)
    return np.fromiter(itertools.chain.from_iterable(rows), np.float64).reshape(-1, 7)


def _mean(values: NDArray[np.float64]) -> float | None:
    known = values[values > -1]
    # Rounded, as the epsilon in COCO's precision leaves a perfect score just under 100.
    return round(100 * float(known.mean()), 10) if known.size else None


def _document(truths: Sequence[Truth], classes: int, kind: str) -> dict[str, Any]:
    annotations = [record for number, truth in enumerate(truths) for record in _annotations(truth, number, kind)]
    for number, record in enumerate(annotations, 1):
        record["id"] = number
    return {
        "images": [_image(truth, number) for number, truth in enumerate(truths)],
        "categories": [{"id": label, "name": str(label)} for label in range(classes)],
        "annotations": annotations,
    }


def _image(truth: Truth, number: int) -> Record:
    keys = zip(_LVIS_KEYS, CHECKED_LABELS, strict=True)
    checked = {
        theirs: [label for label in truth[ours].tolist() if label >= 0] for theirs, ours in keys if ours in truth
    }
    return {"id": number, "height": truth["size"][0], "width": truth["size"][1], **checked}


def _annotations(truth: Truth, image: int, kind: str) -> list[Record]:
    columns = (truth[key].tolist() for key in ("bbox", "labels", "area", "iscrowd", "difficult"))
    records = [
        {
            "image_id": image,
            "category_id": label,
            "bbox": box,
            "area": _IGNORED_AREA if difficult else area,
            "iscrowd": int(crowd),
        }
        for box, label, area, crowd, difficult in zip(*columns, strict=True)
    ]
    if kind == "segm":
        for record, mask in zip(records, truth["masks"], strict=True):
            # An object with no mask excuses whatever is detected inside its box, as a crowd region does.
            record |= {
                "segmentation": mask or rle.from_box(record["bbox"], truth["size"]),
                "iscrowd": record["iscrowd"] if mask else 1,
            }
    if kind == "keypoints":
        for record, points in zip(records, truth["keypoints"].tolist(), strict=True):
            record["keypoints"] = [value for point in points for value in point]
            record["num_keypoints"] = sum(point[2] > 0 for point in points)
    if kind not in _COCO_CAPS:  # a further kind that hotcoco scores
        for record, values in zip(records, truth[kind].tolist(), strict=True):
            record[kind] = values
    return records
