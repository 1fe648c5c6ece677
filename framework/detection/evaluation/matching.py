"""Matches an image's detections to its objects, as COCO does at an IoU of 0.5."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.targets import CHECKED_LABELS
from ..predict.postprocess import Detections

Overlaps = Callable[[Detections, dict[str, Any]], NDArray[Any]]  # (D, G) IoUs of detections and ground truth

_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Matching:
    """One image's detections, from the highest score down.

    Attributes:
        order: their rows in `found`.
        partners: the row in `truth` that each has found, or -1.
        overlaps: its IoU with that object.
        is_false: it has found none, and no crowd region or difficult object excuses it.
    """

    found: Detections
    truth: dict[str, Any]
    order: NDArray[np.intp]
    partners: NDArray[np.int64]
    overlaps: NDArray[np.float64]
    is_false: NDArray[np.bool_]


def rounded_scores(found: Detections) -> NDArray[np.float64]:
    """Returns the scores rounded, since 0.9 in float32 is under 0.9."""
    return found["scores"].double().numpy().reshape(-1).round(6)


def ignored_objects(truth: dict[str, Any]) -> NDArray[np.bool_]:
    return truth["iscrowd"].numpy() | truth["difficult"].numpy()


def box_overlaps(found: Detections, truth: dict[str, Any]) -> NDArray[Any]:
    """Returns the (D, G) IoUs of upright boxes. With a crowd region, it is the share of the box that lies inside."""
    (left, top, right, bottom), (x1, y1, x2, y2) = found["boxes"].numpy().T[..., None], truth["boxes"].numpy().T
    widths, heights = np.minimum(right, x2) - np.maximum(left, x1), np.minimum(bottom, y2) - np.maximum(top, y1)
    shared, own = np.maximum(widths, 0) * np.maximum(heights, 0), (right - left) * (bottom - top)
    return shared / np.maximum(np.where(truth["iscrowd"].numpy(), own, own + (x2 - x1) * (y2 - y1) - shared), 1e-9)


def match_boxes(
    found: Detections, truth: dict[str, Any], lowest_score: float = 0, measure: Overlaps = box_overlaps
) -> Matching:
    """Matches as COCO does at IoU 0.5. Higher scores choose first, so one matching holds for every threshold."""
    scores, ignored = rounded_scores(found), ignored_objects(truth)
    order = np.argsort(-scores, kind="stable")[: int((scores >= lowest_score).sum())]
    ious = measure(found, truth)[order]
    labels = found["labels"].numpy().reshape(-1)[order]
    ious *= (labels[:, None] == truth["labels"].numpy()) & (ious >= _LEAST_OVERLAP)
    is_excused = ious[:, ignored].any(1)
    if CHECKED_LABELS[0] in truth:  # LVIS knows a detection to be false only for some classes in each image
        absent, partial = (np.asarray(truth[key]) for key in CHECKED_LABELS)
        is_excused |= ~np.isin(labels, [*truth["labels"].tolist(), *absent]) | np.isin(labels, partial)
    ious[:, ignored] = 0
    partners, overlaps = np.full(len(order), -1), np.zeros(len(order))
    for place in np.flatnonzero(ious.any(1)).tolist():
        if ious[place, best := ious[place].argmax()]:
            partners[place], overlaps[place] = best, ious[place, best]
            ious[:, best] = 0
    return Matching(found, truth, order, partners, overlaps, (partners < 0) & ~is_excused)
