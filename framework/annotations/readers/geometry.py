"""The shapes that labelling tools draw, as lists of points."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.annotations.readers.coco.fields import class_name

Point = tuple[float, float]

_ELLIPSE_POINTS = 32


@dataclass(frozen=True)
class Shape:
    """One drawn shape. In an image, shapes with the same label and `group` are merged into one object.

    Attributes:
        parts: lists of points.
        is_outline: the parts are the polygons of a mask, and not only the corners of a box.
        corners: the box as x1, y1, x2, y2. If it is empty, the box is the extent of the parts.
        fields: its further fields by name. Of merged shapes, the first with a value gives it.
    """

    label: str
    parts: list[list[Point]]
    is_outline: bool = False
    group: object = None
    difficult: bool = False
    crowd: bool = False
    corners: Sequence[float] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)


def shape(label: object, points: Iterable[Point], is_outline: bool = False, **details: Any) -> Shape:
    """Returns a Shape of one part, after checking its label and points."""
    points = list(points)
    if not (name := "" if label is None else class_name(label)):
        raise ValueError("a shape has no label. Give it one, or delete it")
    if not points or not math.isfinite(sum(map(sum, points))):
        raise ValueError(f"a shape of {name!r} has no points, or some that are not finite")
    return Shape(name, [points], is_outline, **details)


def rectangle(x1: float, y1: float, x2: float, y2: float) -> list[Point]:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> list[Point]:
    """Returns a polygon, from a centre and two radii."""
    angles = (2 * math.pi * number / _ELLIPSE_POINTS for number in range(_ELLIPSE_POINTS))
    return [(x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)) for angle in angles]


def rotate_points(points: list[Point], degrees: float, about: Point) -> list[Point]:
    """Rotates points clockwise, as seen on screen, about the point `about`."""
    if not degrees:
        return points
    cos, sin, (x0, y0) = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), about
    return [(x0 + (x - x0) * cos - (y - y0) * sin, y0 + (x - x0) * sin + (y - y0) * cos) for x, y in points]


def merge_groups(shapes: list[Shape]) -> list[Shape]:
    objects: dict[object, Shape] = {}
    for number, each in enumerate(shapes):
        key = number if each.group is None else (each.label, each.group)
        if (first := objects.setdefault(key, each)) is not each:
            # A box that is grouped with a polygon adds nothing to it.
            is_outline = first.is_outline or each.is_outline
            parts = [part for one in (first, each) if one.is_outline == is_outline for part in one.parts]
            objects[key] = Shape(each.label, parts, is_outline, fields={**each.fields, **first.fields})
    return list(objects.values())
