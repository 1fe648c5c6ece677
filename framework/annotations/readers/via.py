"""Reads the JSON export or project file of the VGG Image Annotator, versions 1 and 2."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.geometry import Point, ellipse, rectangle, rotate_points, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader, without_untagged
from framework.errors import some_of
from framework.registry import READERS

_CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type")
_ONLY_CLASS = "object"  # the class name if no region has any attribute
_FILE_ATTRIBUTE = re.compile(rb'"file_attributes"\s*:\s*\{\s*"')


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
    file_attributes: Any = None

    def region_list(self) -> list[_Region]:
        return list(self.regions.values() if isinstance(self.regions, dict) else self.regions)


@READERS.register("via", task="detection", tracks_files=True, fallback=True)
class Via(ToolReader):
    """the VGG Image Annotator's JSON"""

    reads_file_attributes = False

    def files(self) -> list[Path]:
        files = self.sniff([".json"], b'"filename"', b'"regions"')
        has_attributes = any(_FILE_ATTRIBUTE.search(self.data.sample(file)) for file in files)
        has_only_those = has_attributes and not any(map(self._has_regions, files))
        return files if has_only_those == self.reads_file_attributes else []

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        entries = self._entries(file)
        attribute = _class_attribute([region.region_attributes for entry in entries for region in entry.region_list()])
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

    def _entries(self, file: Path) -> list[_Entry]:
        content: dict[str, Any] = self.read_json(file, dict[str, Any])
        entries = msgspec.convert(content.get("_via_img_metadata", content), dict[str, _Entry], strict=False)
        return list(entries.values())

    def _has_regions(self, file: Path) -> bool:
        mark = b'"shape_attributes"'
        return mark in self.data.sample(file) or mark in self.data.read_bytes(file).replace(b"\0", b"")


@READERS.register("via_attributes", task="classification", tracks_files=True, fallback=True)
class ViaAttributes(Via):
    """the VGG Image Annotator's JSON, with file attributes and no regions"""

    reads_file_attributes = True

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        entries = self._entries(file)
        attributes = [msgspec.convert(entry.file_attributes or {}, dict[str, Any]) for entry in entries]
        attribute = _class_attribute(attributes) or ""
        labels = (list(filter(None, map(class_name, _ticked(each.get(attribute, ""))))) for each in attributes)
        images = [AnnotatedImage(entry.filename, label=label) for entry, label in zip(entries, labels, strict=True)]
        yield from without_untagged(images)


def _class_attribute(attributes: list[dict[str, Any]]) -> str | None:
    names = {name for each in attributes for name, value in each.items() if value not in ("", {})}
    fitting = names if len(names) < 2 else {name for name in names if name.lower() in _CLASS_ATTRIBUTES}
    if names and len(fitting) != 1:
        raise ValueError(
            f"any of the attributes {some_of(map(repr, sorted(names)))} could be the class. Call that one `class`, and "
            f"no other one of {', '.join(_CLASS_ATTRIBUTES)}"
        )
    return next(iter(fitting), None)


def _label(region: _Region, attribute: str | None) -> Any:
    ticked = _ticked(region.region_attributes.get(attribute) if attribute else _ONLY_CLASS)
    if len(ticked) > 1:
        raise ValueError(f"a region has several classes: {some_of(ticked)}")
    return next(iter(ticked), None)


def _ticked(value: Any) -> list[Any]:
    """Returns the names of an attribute's ticked checkboxes, or else its one value."""
    return [name for name, is_ticked in value.items() if is_ticked] if isinstance(value, dict) else [value]


def _points(drawn: _Geometry) -> list[Point]:
    if drawn.name == "rect":
        return rectangle(drawn.x, drawn.y, drawn.x + drawn.width, drawn.y + drawn.height)
    if drawn.name == "circle":
        return ellipse(drawn.cx, drawn.cy, drawn.r, drawn.r)
    if drawn.name == "ellipse":
        centre = drawn.cx, drawn.cy
        return rotate_points(ellipse(*centre, drawn.rx, drawn.ry), math.degrees(drawn.theta), centre)
    return list(zip(drawn.all_points_x, drawn.all_points_y, strict=True)) if drawn.name == "polygon" else []
