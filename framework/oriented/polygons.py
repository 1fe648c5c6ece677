"""Exact geometry on the corners of oriented boxes, by shapely. Corners are (N, 4, 2) arrays.

torchvision's rotated `box_iou` is not used, since it is far off for some boxes whose sides lie on one line.
"""

from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_TOLERANCE = 0.01  # in pixels
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], dtype=bool)


def smallest_rectangles(contours: ArrayLike) -> Floats:
    """Returns the corners of the rectangle of least area round each of (N, P, 2) contours.

    They go clockwise on the screen, from the left end of the side that is most nearly the top. Points that lie on a
    line get a rectangle one pixel wide.
    """
    contours = np.asarray(contours, dtype=np.float64)
    if not len(contours):
        return np.zeros((0, 4, 2))
    origins = contours[:, :1]  # rounding errors grow with the distance from the origin
    rectangles = shapely.oriented_envelope(shapely.linestrings(np.concatenate([contours, origins], 1) - origins))
    if (is_flat := shapely.area(rectangles) < _TOLERANCE**2).any():
        rectangles[is_flat] = shapely.oriented_envelope(shapely.buffer(rectangles[is_flat], 0.5, quad_segs=2))
    corners = shapely.get_coordinates(shapely.orient_polygons(rectangles)).reshape(-1, 5, 2)[:, :4] + origins
    sides = np.roll(corners, -1, 1) - corners
    first = (sides[..., 0] / np.linalg.norm(sides, axis=2)).argmax(1)
    return corners[np.arange(len(corners))[:, None], (first[:, None] + np.arange(4)) % 4]


def cut_to_windows(corners: ArrayLike, windows: ArrayLike) -> tuple[Floats, Floats]:
    """Shrinks each box to its part inside its window, an x1, y1, x2, y2, and keeps its angle.

    It returns the new corners, and the (N, 4) upright boxes round those parts, which are zeros where nothing is left.
    A box of which only a corner sticks out stays as it is. The boxes may be any parallelograms.
    """
    corners = np.array(corners, dtype=np.float64).reshape(-1, 4, 2)
    extents, windows = _extents(corners), np.broadcast_to(np.asarray(windows, dtype=np.float64), (len(corners), 4))
    is_gone = _shared_area(extents, windows) <= 0
    sticks_out = ((windows - extents) * [1, 1, -1, -1] > _TOLERANCE).any(1)
    rows = np.flatnonzero(sticks_out & ~is_gone)
    parts = shapely.intersection(shapely.polygons(corners[rows]), shapely.box(*windows[rows].T))
    is_gone[rows] = shapely.area(parts) <= 0
    rows, parts = rows[~is_gone[rows]], parts[~is_gone[rows]]
    if len(rows):
        points, owners = shapely.get_coordinates(parts, return_index=True)
        origins, axes = corners[rows, :1], corners[rows][:, [1, 3]] - corners[rows, :1]
        shares = ((points[:, None] - origins[owners]) @ np.linalg.pinv(axes)[owners])[:, 0]  # of the two sides
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        low, high = (each.reduceat(shares, starts)[:, None] for each in (np.minimum, np.maximum))
        corners[rows], extents[rows] = origins + np.where(_UNIT_SQUARE, high, low) @ axes, shapely.bounds(parts)
    extents[is_gone] = 0
    return corners, extents


class Polygons:
    """Holds oriented boxes in the form in which they are compared."""

    def __init__(self, corners: ArrayLike) -> None:
        corners = np.asarray(corners, dtype=np.float64).reshape(-1, 4, 2)
        self._shapes: NDArray[Any] = shapely.polygons(corners)
        self._extents, self.areas = _extents(corners), shapely.area(self._shapes)

    def most_shared(self, rows: Any, others: "Polygons", other_rows: Any) -> Floats:
        """Returns a cheap upper bound of `shared`."""
        bound = _shared_area(self._extents[rows], others._extents[other_rows])
        return np.minimum(bound, np.minimum(self.areas[rows], others.areas[other_rows]))

    def shared(self, rows: Any, others: "Polygons", other_rows: Any) -> Floats:
        """Returns the areas that pairs of boxes have in common. The two indices are broadcast."""
        return shapely.area(shapely.intersection(self._shapes[rows], others._shapes[other_rows]))


def oriented_iou(first: ArrayLike, second: ArrayLike, is_crowd: ArrayLike = False) -> Floats:
    """Returns the (N, M) IoUs of two sets of corners. With a crowd region of `second`, it is the share inside that."""
    ours, theirs = Polygons(first), Polygons(second)
    shared = ours.most_shared(np.arange(len(ours.areas))[:, None], theirs, slice(None))
    rows, columns = np.nonzero(shared)
    shared[rows, columns] = ours.shared(rows, theirs, columns)
    own = ours.areas[:, None]
    return shared / np.maximum(np.where(is_crowd, own, own + theirs.areas - shared), 1e-12)


def _extents(corners: Floats) -> Floats:
    return np.concatenate([corners.min(1), corners.max(1)], 1)


def _shared_area(first: Floats, second: Floats) -> Floats:
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return sides.clip(min=0).prod(-1)
