"""Parses the rows of a YOLO label file."""

import math
import reprlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SLACK = 0.5  # how far outside the image a value may be, before it is taken for pixels
_MAX_KEYPOINTS = 200
_EXAMPLE = "A row is a class and a box's centre, width and height, as shares of the image: `0 0.5 0.5 0.25 0.4`."


@dataclass(frozen=True, slots=True)
class Row:
    """One object, with coordinates as fractions of the image's width and height."""

    class_id: int
    corners: list[float]
    polygon: list[float]
    keypoints: list[float]


def parse_row(line: str, class_ids: Collection[int], keypoint_shape: tuple[int, int]) -> Row:
    """Parses one row. A faulty one raises a ValueError whose text is written to follow `file:line:`."""
    try:
        first, *values = map(float, line.split())
    except ValueError:
        problem = "has commas" if "," in line else "is not all numbers"
        raise ValueError(f"{reprlib.repr(line)} {problem}. {_EXAMPLE}") from None
    if first not in class_ids and min(class_ids) < first < max(class_ids):
        raise ValueError(
            f"has the class {first:g}, which has no name. If its line among the names is blank, remove it."
        )
    if first not in class_ids:
        raise ValueError(
            f"has the class {first:g}, but the declared ones run from {min(class_ids)} to {max(class_ids)}. {_EXAMPLE}"
        )
    count, width = keypoint_shape
    points: list[float] = []
    if count and len(values) == 4 + count * width:
        for start in range(4, len(values), width):
            x, y, *flag = values[start : start + width]
            points += [x, y, flag[0] if flag else 2.0 * (x > 0 or y > 0)]
        values = values[:4]
    elif len(values) != 4 and (count or len(values) < 6 or len(values) % 2):
        others = f"or {5 + count * width} with keypoints" if count else "or a class and three or more points"
        others += "" if count else " (keypoints need `kpt_shape` in the YAML file)"
        raise ValueError(f"has {len(values) + 1} numbers, where 5 are expected, {others}. {_EXAMPLE}")
    places = [*values, *points[0::3], *points[1::3]]
    if not (math.isfinite(sum(values) + sum(points)) and min(places) >= -SLACK and max(places) <= 1 + SLACK):
        hint = " If they are keypoints' flags, give `kpt_shape` in the YAML file."
        hint = hint if len(values) > 4 and 2 in values else ""
        raise ValueError(f"{reprlib.repr(line)} has values far outside 0 to 1, as pixels would be. {_EXAMPLE}{hint}")
    if len(values) > 4:
        xs, ys = values[0::2], values[1::2]
        return Row(int(first), [min(xs), min(ys), max(xs), max(ys)], values, [])
    x, y, w, h = values
    return Row(int(first), [x - w / 2, y - h / 2, x + w / 2, y + h / 2], [], points)


def is_oriented_box(polygon: list[float]) -> bool:
    """Returns whether a polygon is a parallelogram that is not axis-aligned."""
    if len(polygon) != 8:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = polygon
    return max(abs(x1 + x3 - x2 - x4), abs(y1 + y3 - y2 - y4)) < 1e-3 < min(abs(x1 - x2), abs(y1 - y2))


def look_like_poses(polygons: list[list[float]]) -> bool:
    """Returns whether most rows that were read as polygons are really a box with keypoints inside it."""
    return len(set(map(len, polygons))) == 1 and sum(map(_is_pose, map(np.array, polygons))) > len(polygons) / 2


def _is_pose(values: NDArray[np.float64]) -> bool:
    centre, sides, rest = values[:2], values[2:4], values[4:]
    has_flags = len(rest) % 3 == 0 and np.isin(rest[2::3], (0, 1)).all()
    points = rest.reshape(-1, 3 if has_flags else 2)[:, :2]
    points = points[points.any(1)]  # without those that are not labelled
    if not (np.abs(points - centre) <= 0.6 * sides).all() or is_oriented_box(values.tolist()):
        return False
    # Read as a polygon's second point, a box's size would lie far from the other points or make edges cross.
    others = np.vstack([centre, points])
    gap = np.linalg.norm(sides - sides.clip(others.min(0), others.max(0)))
    return bool(has_flags or gap > np.linalg.norm(np.ptp(others, axis=0)) or _crosses_itself(values.reshape(-1, 2)))


def _crosses_itself(points: NDArray[np.float64]) -> bool:
    points = points[:_MAX_KEYPOINTS]
    edges, offsets = np.roll(points, -1, 0) - points, points[None] - points[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]  # (edge, point): which side
    straddles = sides * np.roll(sides, -1, 1) < -1e-12
    return bool((straddles & straddles.T).any())
