"""Reads LabelMe's JSON: one file for each image."""

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.geometry import Point, ellipse, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader, without_untagged
from framework.registry import READERS

_TICKED_FLAG = re.compile(rb'"flags"\s*:\s*\{[^{}]*:\s*true')
_SEVERAL_TICKED = re.compile(_TICKED_FLAG.pattern + rb"[^{}]*:\s*true")
_IGNORED = re.compile(rb'"__ignore__"\s*:\s*true')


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


class _FlaggedFile(_File):
    flags: dict[str, bool] | None = None


@READERS.register("labelme", task="detection", tracks_files=True, fallback=True)
class LabelMe(ToolReader):
    """LabelMe's JSON file for each image"""

    reads_flags = False

    def files(self) -> list[Path]:
        files = self.sniff([".json"], b'"shapes"', b'"image')
        has_shapes = any(b'"points"' in self.data.sample(file) for file in files)
        has_only_flags = not has_shapes and any(_TICKED_FLAG.search(self.data.sample(file)) for file in files)
        return files if has_only_flags == self.reads_flags else []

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


@READERS.register("labelme_flags", task="classification", tracks_files=True, fallback=True)
class LabelMeFlags(LabelMe):
    """LabelMe's JSON file for each image, with flags and no shapes"""

    reads_flags = True

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        content: _FlaggedFile = self.read_json(file, _FlaggedFile)
        ticked = [class_name(name) for name, is_ticked in (content.flags or {}).items() if is_ticked]
        if "__ignore__" in ticked:
            note = "images are flagged `__ignore__`, and were left out"
            yield AnnotatedImage(content.image_path, notes=[note], is_skipped=True)
        else:
            yield from without_untagged([AnnotatedImage(content.image_path, label=ticked)], self._has_several)

    @functools.cached_property
    def _has_several(self) -> bool:
        samples = map(self.data.sample, self.files())
        return any(_SEVERAL_TICKED.search(each) and not _IGNORED.search(each) for each in samples)
