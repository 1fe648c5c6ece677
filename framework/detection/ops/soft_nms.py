"""Soft non-maximum suppression. It runs on the host, since each round depends on the one before."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]


def soft_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, sigma: float | None, score_threshold: float
) -> tuple[Tensor, Tensor]:
    """Returns the indices of the boxes that stay above `score_threshold`, the best first, and their lowered scores.

    Only the boxes of one group lower each other. The decay is Gaussian with a `sigma`, and otherwise linear.
    """
    corners, lowered = (each.detach().cpu().double().numpy().copy() for each in (boxes, scores))
    group_of = groups.cpu().numpy()
    for group in np.unique(group_of):
        rows = np.flatnonzero(group_of == group)
        while len(rows := rows[lowered[rows] > score_threshold]) > 1:
            best = rows[lowered[rows].argmax()]
            rows = rows[rows != best]
            overlaps = _overlaps(corners[best], corners[rows])
            lowered[rows] *= np.exp(-(overlaps**2) / sigma) if sigma else 1 - overlaps * (overlaps > iou_threshold)
    order = np.argsort(-lowered, kind="stable")
    kept = order[lowered[order] > score_threshold]
    return torch.from_numpy(kept).to(boxes.device), torch.from_numpy(lowered[kept]).to(scores)


def _overlaps(box: Floats, others: Floats) -> Floats:
    """Returns the IoU of one box with each of (D, 4) others."""
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(min=0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return shared / union.clip(min=np.finfo(np.float64).tiny)
