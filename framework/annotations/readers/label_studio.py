"""Reads Label Studio's JSON export."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec

from framework.annotations.folder import IMAGE_SUFFIXES
from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.geometry import Point, ellipse, rectangle, rotate_points, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader, without_untagged
from framework.annotations.readers.xml_file import FROM_XML_SAFE
from framework.annotations.uploads import UPLOAD_PREFIX, uploaded_names
from framework.errors import some_of
from framework.registry import READERS

_REGIONS = ("rectangle", "polygon", "ellipse")


class _Value(msgspec.Struct):
    """A region, in percent of the image. A rectangle rotates about its first corner, an ellipse about its centre."""

    x: float = 0
    y: float = 0
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float = 0
    points: list[Point] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    labels: list[str] = []
    choices: list[str] = []
    taxonomy: list[list[str]] = []

    @property
    def chosen(self) -> list[str]:
        """The choices. One from a taxonomy is named by its path, since two branches may have a leaf of one name."""
        return [*self.choices, *map("/".join, self.taxonomy)]


class _Result(msgspec.Struct):
    type: str
    id: str | int | None = None
    value: _Value | None = None
    original_width: int = 0
    original_height: int = 0


class _Annotation(msgspec.Struct):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None  # every export has them. A file to import may not
    predictions: Any = ()


@READERS.register("label_studio", task="detection", tracks_files=True, fallback=True)
class LabelStudio(ToolReader):
    """Label Studio's JSON export, with rectangles, polygons or ellipses"""

    in_fractions = True

    def files(self) -> list[Path]:
        predicted = self.sniff([".json"], b'"result"', b'"model_version": "visionrig"')  # perhaps with no region
        return sorted({*predicted, *self.sniff([".json"], b'"result"', b'"original_width"')})

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        tasks: list[_Task] = self.read_json(file, list[_Task])
        originals = defaultdict(set)
        for name in self.data.image_names():
            for uploaded in uploaded_names(name):
                originals[uploaded].add(name)
        is_predicted = all(task.annotations is None for task in tasks)  # as `predict --format` writes them
        for task in tasks:
            done = [each for each in task.annotations or () if not each.was_cancelled]
            if is_predicted:
                done = msgspec.convert(task.predictions, list[_Annotation], strict=False)[-1:]
            if not done:
                note = "tasks are not annotated or were skipped, and were left out"
                yield AnnotatedImage("", notes=[note], is_skipped=True)
                continue
            results = max(reversed(done), key=lambda each: each.ground_truth).result
            item = AnnotatedImage(_image_of(task, originals))
            if is_predicted:
                item.notes.append("tasks have no annotations, so a model's predictions are read as their labels")
            if len(done) > 1:
                item.notes.append("tasks have several annotations, of which the ground truth or else the last is used")
            try:
                self._annotate(item, results)
            except ValueError as error:
                raise ValueError(f"the task of {item.image}: {error}") from None
            yield item

    def _annotate(self, item: AnnotatedImage, results: list[_Result]) -> None:
        # A `Rectangle` or a `KeyPoint` with `Labels` gives two results with one id, and only the second has the class.
        labelled = {each.id for each in results if each.type == "labels"}
        drawn = {each.id: each.type for each in results if each.type in (*_REGIONS, "keypoint", "brush") and each.id}
        for each in results:
            value, size = each.value or _Value(), (each.original_height, each.original_width)
            is_point = value.width is not None and value.height is None
            kind = (
                drawn.get(each.id or "", "keypoint" if is_point else "rectangle")
                if each.type == "labels"
                else each.type
            )
            is_region = kind.removesuffix("labels") in _REGIONS
            is_region |= bool(value.rectanglelabels or value.polygonlabels or value.ellipselabels)
            if each.value and is_region and (each.type == "labels" or each.id not in labelled):
                labels = [*value.rectanglelabels, *value.polygonlabels, *value.ellipselabels, *value.labels]
                if len(labels) > 1 or min(size) <= 0:
                    raise ValueError("a region has several labels, or no `original_width` and `original_height`")
                item.size, is_outline = size, value.width is None or bool(value.rotation)
                item.shapes.append(
                    shape(labels[0].translate(FROM_XML_SAFE) if labels else None, _points(value, size), is_outline)
                )
            elif not is_region and each.type.endswith("labels"):
                item.notes.append(f"regions of the kind {kind!r} are not read, and were left out")


@READERS.register("label_studio_choices", task="classification", tracks_files=True, fallback=True)
class LabelStudioChoices(LabelStudio):
    """Label Studio's JSON export, with choices or a taxonomy for whole images"""

    def files(self) -> list[Path]:
        marks = b'"choices"', b'"taxonomy"'
        return sorted({file for mark in marks for file in self.sniff([".json"], b'"result"', mark)})

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        yield from without_untagged(list(super().read_file(file)))

    def _annotate(self, item: AnnotatedImage, results: list[_Result]) -> None:
        # A choice that has the id of a region describes that region.
        regions = {each.id for each in results if not (each.value and each.value.chosen)} - {None}
        values = (each.value for each in results if each.value and each.id not in regions)
        item.label = list(filter(None, (class_name(name) for value in values for name in value.chosen)))


def _points(value: _Value, size: tuple[int, int]) -> list[Point]:
    """Returns a region's points as fractions of the image's size. Rotation is done in pixels, to keep angles true."""
    scale_y, scale_x = (side / 100 for side in size)
    x, y = value.x * scale_x, value.y * scale_y
    if value.width is not None and value.height is not None:
        points = rectangle(x, y, x + value.width * scale_x, y + value.height * scale_y)
    elif value.radiusX is not None and value.radiusY is not None:
        points = ellipse(x, y, value.radiusX * scale_x, value.radiusY * scale_y)
    else:
        points = [(each[0] * scale_x, each[1] * scale_y) for each in value.points]
    return [(each[0] / size[1], each[1] / size[0]) for each in rotate_points(points, value.rotation, (x, y))]


def _image_of(task: _Task, originals: dict[str, set[str]]) -> str:
    for value in [task.data.get("image"), *task.data.values()]:
        url = urlsplit(value if isinstance(value, str) else "")
        path = parse_qs(url.query).get("d", [unquote(url.path)])[0]  # local storage has it in the query
        if path.lower().endswith(IMAGE_SUFFIXES):
            return _original(os.path.basename(path), originals) if "/upload/" in url.path else path.lstrip("/")
    raise ValueError("a task names no image file in its `data`")


def _original(stored: str, originals: dict[str, set[str]]) -> str:
    """Returns the name of the image that was uploaded as `stored`, given the images by their `uploaded_names`."""
    if stored in originals.get(stored, ()):
        return stored
    name = UPLOAD_PREFIX.sub("", stored)
    if len(found := originals.get(name, {name})) > 1:
        raise ValueError(
            f"{stored} could be the upload of any of {some_of(sorted(found))}. Give the right one that name"
        )
    return min(found)
