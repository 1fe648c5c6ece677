"""Finds the score threshold at which a detector's F1 is best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..predict.postprocess import Detections
from .matching import Overlaps, box_overlaps, ignored_objects, match_boxes, rounded_scores

FIGURES = "threshold", "F1", "precision", "recall"
RESULTS = {name: f"bbox/{name}" for name in FIGURES}  # their names among an evaluation's results


class BestF1:
    """Pools all classes' boxes at an IoU of 0.5. `is_scored` says which labels the test set has a category for."""

    def __init__(self, is_scored: Sequence[bool], kind: str = "bbox", overlaps: Overlaps = box_overlaps) -> None:
        self.names = [f"{kind}/{name}" for name in FIGURES]
        self._is_scored, self._overlaps = np.array(is_scored, dtype=bool), overlaps
        self._scores: list[NDArray[np.float64]] = [np.zeros(0)]
        self._is_right: list[NDArray[np.bool_]] = [np.zeros(0, dtype=bool)]
        self._objects = 0

    def add(self, found: Detections, truth: dict[str, Any]) -> None:
        matching = match_boxes(found, truth, measure=self._overlaps)
        is_right, labels = matching.partners >= 0, found["labels"].numpy().reshape(-1)[matching.order]
        counts = is_right | (matching.is_false & self._is_scored[labels])
        self._scores.append(rounded_scores(found)[matching.order][counts])
        self._is_right.append(is_right[counts])
        self._objects += int((~ignored_objects(truth)).sum())

    def compute(self) -> dict[str, float | None]:
        """Returns the threshold from 0 to 1, and the rest in percent. If no box is right, there is no threshold."""
        scores, is_right = np.concatenate(self._scores), np.concatenate(self._is_right)
        if not is_right.any():
            nothing = 0.0 if self._objects else None
            return dict(zip(self.names, (None, nothing, None, nothing), strict=True))
        order = np.argsort(-scores)
        scores, right = scores[order], is_right[order].cumsum()
        ends = np.flatnonzero(np.diff(scores, append=-1))  # no threshold parts equal scores
        f1 = 2 * right[ends] / (ends + 1 + self._objects)
        last = ends[f1.argmax()]
        # Half way to the next score, so that a detection's rounding does not decide its side.
        threshold = (scores[last] + scores[last + 1]) / 2 if last + 1 < len(scores) else max(scores[last] - 1e-4, 0)
        shares = f1.max(), right[last] / (last + 1), right[last] / self._objects
        values = round(float(threshold), 7), *(100 * float(share) for share in shares)
        return dict(zip(self.names, values, strict=True))
