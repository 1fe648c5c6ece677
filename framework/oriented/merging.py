"""Joins the oriented boxes that several tiles, or several views, have found for one object."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.detection import Piece, fuse_detections

from .polygons import Floats, Polygons, cut_to_windows, oriented_iou, smallest_rectangles

_AGREEING = 0.7  # the IoU with the surest box from which another counts towards their mean
_LARGE = 0.25  # of the weightiest piece's weight, which goes by the square of its area
_SHIFTS = (np.arange(4)[:, None] + np.arange(4)) % 4


class OrientedPieces:
    """Gives `merge_detections` the geometry of oriented boxes, in an image of (height, width) `size`."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._image = 0, 0, size[1], size[0]

    def overlaps(self, pieces: Sequence[Piece], others: Sequence[Piece]) -> Floats:
        """Returns each of `others`' highest IoU with one of `pieces`, in the part of the image that both tiles show."""
        pairs = [(piece, other) for other in others for piece in pieces]
        windows = np.array([[each.tile.window for each in pair] for pair in pairs])
        shown = np.hstack([windows[..., :2].max(1), windows[..., 2:].min(1)])
        (ours, seen), (theirs, also_seen) = (cut_to_windows(_corners(side), shown) for side in zip(*pairs, strict=True))
        return (_paired_iou(ours, theirs) * (seen.any(1) & also_seen.any(1))).reshape(len(others), -1).max(1)

    def join(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """Returns the mean of the boxes that no tile has cut or, where there are none, a box round all the pieces."""
        whole = [each for each in pieces if not each.is_cut]
        weights = np.array([each.weight for each in whole or pieces])
        points = _mean(_corners(whole), weights) if whole else _union(_corners(pieces), weights)
        corners, boxes = cut_to_windows(smallest_rectangles([points]), self._image)
        return {"box": boxes[0].round(3).tolist(), "corners": corners[0].round(3).tolist()}


def fuse_views(views: Sequence[dict[str, Any]], is_mirrored: Sequence[bool]) -> dict[str, Any]:
    """Returns one detection for each object, with the mean of its oriented boxes in an image's views."""
    corners, boxes = (torch.cat([each[key] for each in views]) for key in ("corners", "boxes"))

    def average(rows: list[int], weights: Tensor) -> dict[str, Tensor]:
        mean = smallest_rectangles([_mean(corners[rows].double().numpy(), weights.double().numpy())])[0]
        return {"corners": torch.from_numpy(mean).float(), "boxes": weights @ boxes[rows] / weights.sum()}

    return fuse_detections(views, is_mirrored, torch.from_numpy(oriented_iou(corners, corners)), average)


def _mean(corners: Floats, weights: Floats) -> Floats:
    """Returns the weighted mean of the boxes that agree with the weightiest."""
    best = corners[weights.argmax()]
    weights = weights * (_paired_iou(corners, np.broadcast_to(best, corners.shape)) >= _AGREEING)
    shifts = ((corners[:, _SHIFTS] - best) ** 2).sum((2, 3)).argmin(1)  # so that each starts at the same corner
    aligned = corners[np.arange(len(corners))[:, None], _SHIFTS[shifts]]
    return np.average(aligned, 0, weights) if weights.any() else best


def _union(corners: Floats, weights: Floats) -> Floats:
    """Returns the box round the large pieces, lengthened to the small ones, which show too little to give an angle."""
    (box,) = smallest_rectangles([corners[weights >= _LARGE * weights.max()].reshape(-1, 2)])
    box = box if np.linalg.norm(box[1] - box[0]) >= np.linalg.norm(box[3] - box[0]) else np.roll(box, 1, 0)
    side = box[1] - box[0]
    shares = (corners - box[0]) @ side / (side @ side)
    return box + np.outer([shares.min(), shares.max() - 1, shares.max() - 1, shares.min()], side)


def _corners(pieces: Sequence[Piece]) -> Floats:
    return np.array([each.to_image(each.record["corners"]) for each in pieces])


def _paired_iou(first: Floats, second: Floats) -> Floats:
    ours, theirs = Polygons(first), Polygons(second)
    shared = ours.shared(slice(None), theirs, slice(None))
    return shared / np.maximum(ours.areas + theirs.areas - shared, 1e-12)
