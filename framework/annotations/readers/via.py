"""Reads the JSON export or project file of the VGG Image Annotator, versions 1 and 2."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations.readers.geometry import Point, ellipse, rectangle, rotate_points, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.errors import some_of
from framework.registry import READERS

_CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type")
_ONLY_CLASS = "object"  # the class name if no region has any attribute


class _Geometry(msgspec.Struct):
    name: str
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float = math.nan
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0
    all_points_x: list[float] = []
    all_points_y: list[float] = []


class _Region(msgspec.Struct):
    shape_attributes: _Geometry
    region_attributes: dict[str, Any] = {}


class _Entry(msgspec.Struct):
    filename: str
    regions: list[_Region] | dict[str, _Region] = []

    def region_list(self) -> list[_Region]:
        return list(self.regions.values() if isinstance(self.regions, dict) else self.regions)


@READERS.register("via", task="detection", tracks_files=True, fallback=True)
class Via(ToolReader):
    """the VGG Image Annotator's JSON"""

    def files(self) -> list[Path]:
        return self.sniff([".json"], b'"filename"', b'"regions"')

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        content: dict[str, Any] = self.read_json(file, dict[str, Any])
        entries = msgspec.convert(content.get("_via_img_metadata", content), dict[str, _Entry], strict=False).values()
        attribute = _class_attribute([region for entry in entries for region in entry.region_list()])
        for entry in entries:
            item = AnnotatedImage(entry.filename)
            for region in entry.region_list():
                kind = region.shape_attributes.name
                try:
                    if points := _points(region.shape_attributes):
                        item.shapes.append(shape(_label(region, attribute), points, kind != "rect"))
                    else:
                        item.skip_shape(kind, ("point", "polyline"))
                except ValueError as error:
                    raise ValueError(f"the image {entry.filename}: {error}") from None
            yield item


def _class_attribute(regions: list[_Region]) -> str | None:
    names = {name for region in regions for name, value in region.region_attributes.items() if value not in ("", {})}
    fitting = names if len(names) < 2 else {name for name in names if name.lower() in _CLASS_ATTRIBUTES}
    if names and len(fitting) != 1:
        raise ValueError(
            f"any of the attributes {some_of(map(repr, sorted(names)))} could be the class. Call that one `class`, and "
            f"no other one of {', '.join(_CLASS_ATTRIBUTES)}"
        )
    return next(iter(fitting), None)


def _label(region: _Region, attribute: str | None) -> Any:
    value = region.region_attributes.get(attribute) if attribute else _ONLY_CLASS
    ticked = [name for name, is_ticked in value.items() if is_ticked] if isinstance(value, dict) else [value]
    if len(ticked) > 1:
        raise ValueError(f"a region has several classes: {some_of(ticked)}")
    return next(iter(ticked), None)


def _points(drawn: _Geometry) -> list[Point]:
    if drawn.name == "rect":
        return rectangle(drawn.x, drawn.y, drawn.x + drawn.width, drawn.y + drawn.height)
    if drawn.name == "circle":
        return ellipse(drawn.cx, drawn.cy, drawn.r, drawn.r)
    if drawn.name == "ellipse":
        centre = drawn.cx, drawn.cy
        return rotate_points(ellipse(*centre, drawn.rx, drawn.ry), math.degrees(drawn.theta), centre)
    return list(zip(drawn.all_points_x, drawn.all_points_y, strict=True)) if drawn.name == "polygon" else []
