"""Reads LabelMe's JSON: one file for each image."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from framework.annotations.readers.geometry import Point, ellipse, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.registry import READERS


class _Shape(msgspec.Struct):
    label: str | int | None
    points: list[Point]
    shape_type: str | None = None  # the first versions had only polygons
    group_id: int | str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str
    image_height: int | None = None
    image_width: int | None = None


@READERS.register("labelme", task="detection", tracks_files=True, fallback=True)
class LabelMe(ToolReader):
    """LabelMe's JSON file for each image"""

    def files(self) -> list[Path]:
        return self.sniff([".json"], b'"shapes"', b'"image')

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        content: _File = self.read_json(file, _File)
        item = AnnotatedImage(content.image_path, size=(content.image_height or 0, content.image_width or 0))
        for each in content.shapes:
            kind, points = each.shape_type or "polygon", each.points
            if kind == "circle" and len(points) == 2:  # its centre, and a point on it
                kind, points = "polygon", ellipse(*points[0], *[math.dist(*points)] * 2)
            if each.label == "__ignore__":
                item.notes.append("shapes are labelled `__ignore__`, and were left out")
            elif kind in ("polygon", "rectangle", "mask", "rotation", "oriented_rectangle"):
                is_outline = kind not in ("rectangle", "mask")
                item.shapes.append(shape(each.label, points, is_outline, group=each.group_id))
            else:
                item.skip_shape(kind, ("line", "linestrip", "point", "points"))
        yield item
