"""Converts (N, 4) boxes between COCO's x, y, width, height and the corners x1, y1, x2, y2."""

import cmath
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

UPRIGHT_UNLESS_ORIENTED = "unless the recipe is an oriented one, they are read as their upright extents"


def to_corners(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def clipped_corners(boxes: NDArray[np.float64], sizes: NDArray[np.int32]) -> NDArray[np.float64]:
    """Converts x, y, width, height to corners, clipped to `sizes`: (height, width), with 0 for unknown."""
    limits = np.where(sizes > 0, sizes, np.inf)[..., [1, 0, 1, 0]]
    return np.clip(to_corners(boxes), 0, limits)


def from_corners(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def rotated_extent(box: Sequence[float], degrees: float) -> list[float]:
    """Returns the axis-aligned box around a box rotated about its centre. Both are x, y, width, height."""
    x, y, width, height = box
    cos, sin = (abs(each(math.radians(degrees))) for each in (math.cos, math.sin))
    out_w, out_h = width * cos + height * sin, width * sin + height * cos
    return [round(each, 9) for each in (x + (width - out_w) / 2, y + (height - out_h) / 2, out_w, out_h)]


def box_polygon(box: Sequence[float], degrees: float = 0) -> list[float]:
    """Returns x, y of each corner of an x, y, width, height box, rotated clockwise on screen about its centre."""
    half = complex(*box[2:]) / 2
    centre, turn = complex(*box[:2]) + half, cmath.rect(1, math.radians(degrees))
    corners = (centre + turn * each for each in (-half, half.conjugate(), half, -half.conjugate()))
    return [value for corner in corners for value in (corner.real, corner.imag)]


def describe_rotated(count: int) -> str:
    return f"{count} boxes are turned, and {UPRIGHT_UNLESS_ORIENTED}"
