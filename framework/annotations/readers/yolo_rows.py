"""A row of a YOLO label file."""

import math
import reprlib
from collections.abc import Collection
from dataclasses import dataclass

_SLACK = 0.5  # how far outside the image a value may be, before it is taken for pixels
_EXAMPLE = "A row is a class and a box's centre, width and height, as shares of the image: `0 0.5 0.5 0.25 0.4`."


@dataclass(frozen=True, slots=True)
class Row:
    """In shares of the image's width and height."""

    class_id: int
    corners: list[float]
    polygon: list[float]
    keypoints: list[float]


def parse_row(line: str, class_ids: Collection[int], keypoint_shape: tuple[int, int]) -> Row:
    """Raises a ValueError that reads on from the file and line."""
    try:
        first, *values = map(float, line.split())
    except ValueError:
        problem = "has commas" if "," in line else "is not all numbers"
        raise ValueError(f"{reprlib.repr(line)} {problem}. {_EXAMPLE}") from None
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
        raise ValueError(f"has {len(values) + 1} numbers, where 5 are expected, {others}. {_EXAMPLE}")
    places = [*values, *points[0::3], *points[1::3]]
    if not (math.isfinite(sum(values) + sum(points)) and min(places) >= -_SLACK and max(places) <= 1 + _SLACK):
        raise ValueError(f"{reprlib.repr(line)} has values far outside 0 to 1, as pixels would be. {_EXAMPLE}")
    if len(values) > 4:
        xs, ys = values[0::2], values[1::2]
        return Row(int(first), [min(xs), min(ys), max(xs), max(ys)], values, [])
    x, y, across, down = values
    return Row(int(first), [x - across / 2, y - down / 2, x + across / 2, y + down / 2], [], points)
