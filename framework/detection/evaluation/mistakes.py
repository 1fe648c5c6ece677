"""Finding the test images that a detector gets most wrong, in memory that does not grow with the set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..predict.postprocess import Detections
from .matching import Matching, Overlaps, box_overlaps, ignored_objects, match_boxes, rounded_scores

_IMAGES_KEPT = 6
_OBJECTS_KEPT = 200  # of one image
_THRESHOLDS = np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05])


class _Worst:
    """Keeps the entries of the highest badness. Of equals, the first in the dataset, in whatever order they come."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.entries: list[tuple[float, int, Any]] = []

    def offer(self, badness: float, position: int, details: Any) -> None:
        if len(self.entries) < self._count or badness >= self.entries[-1][0]:
            self.entries.append((badness, position, details))
            self.entries.sort(key=lambda entry: (-entry[0], entry[1]))
            del self.entries[self._count :]


class DetectorMistakes:
    """Ranks images by their count of missed objects and false boxes, and among equals by how loose their boxes are.

    Scores mean something else for each model, so they are cut where the whole set's F1 is best. That is known only
    at the end, so the worst images at each of a few thresholds are kept.
    """

    picture_side = 560

    def __init__(self, classes: list[str], overlaps: Overlaps = box_overlaps) -> None:
        self._classes, self._overlaps = classes, overlaps
        self._worst = [_Worst(_IMAGES_KEPT) for _ in _THRESHOLDS]
        self._objects = 0
        self._right, self._false = np.zeros((2, len(_THRESHOLDS)))

    @property
    def threshold(self) -> float:
        return float(_THRESHOLDS[self._best()])

    def add(self, positions: list[int], predictions: list[Detections], truths: list[dict[str, Any]]) -> None:
        for position, found, truth in zip(positions, predictions, truths, strict=True):
            matching = match_boxes(found, truth, _THRESHOLDS[-1], self._overlaps)
            objects = int((~ignored_objects(truth)).sum())
            counts = rounded_scores(found)[matching.order] >= _THRESHOLDS[:, None]
            right, false = (counts & (matching.partners >= 0)).sum(1), (counts & matching.is_false).sum(1)
            looseness = (right - (counts * matching.overlaps).sum(1)) / np.maximum(right, 1)  # under 1
            self._objects += objects
            self._right += right
            self._false += false
            for worst, badness in zip(self._worst, (objects - right + false + looseness).tolist(), strict=True):
                worst.offer(badness, position, matching)

    def worst(self) -> dict[int, dict[str, Any]]:
        """Returns the worst images' objects and detections, by index. Without annotations there are none."""
        entries = self._worst[self._best()].entries if self._objects else []
        return {position: self._describe(matching) for _, position, matching in entries}

    def _best(self) -> int:
        """Returns the position of the best threshold. Where nothing is right, the lowest threshold is taken."""
        f1 = self._right / np.maximum(self._objects + self._right + self._false, 1)
        return int(f1.argmax()) if f1.any() else len(f1) - 1

    def _describe(self, matching: Matching) -> dict[str, Any]:
        found, truth = matching.found, matching.truth
        count = int((rounded_scores(found) >= self.threshold).sum())
        partners, is_false, ignored = matching.partners[:count], matching.is_false[:count], ignored_objects(truth)
        is_missed = ~ignored & ~np.isin(np.arange(len(ignored)), partners)
        detections = matching.order[:count]
        return {
            "truth": self._items(truth, np.arange(len(ignored)), is_missed, ignored),
            "predicted": self._items(found, detections, is_false, ~is_false & (partners < 0)),
            "missed": int(is_missed.sum()),
            "false": int(is_false.sum()),
        }

    def _items(
        self, objects: dict[str, Any], rows: NDArray[np.intp], wrong: NDArray[np.bool_], ignored: NDArray[np.bool_]
    ) -> list[dict[str, Any]]:
        """Lists some objects, the mistakes first."""
        items = []
        for place in np.argsort(~wrong, kind="stable")[:_OBJECTS_KEPT].tolist():
            row = int(rows[place])
            x1, y1, x2, y2 = (round(value, 1) for value in objects["boxes"][row].tolist())
            points = objects["keypoints"][row].tolist() if "keypoints" in objects else []
            items.append(
                {
                    "name": self._classes[int(objects["labels"][row])],
                    "verdict": "wrong" if wrong[place] else "ignored" if ignored[place] else "right",
                    "score": round(float(objects["scores"][row]), 4) if "scores" in objects else None,
                    "box": (x1, y1, x2, y2),
                    "mask": objects["masks"][row] if "masks" in objects else None,
                    "keypoints": [(round(x, 1), round(y, 1)) for x, y, is_shown in points if is_shown],
                }
            )
            if "corners" in objects:
                items[-1]["corners"] = objects["corners"][row].double().round(decimals=1).tolist()
        return items
