"""Writes detections in the formats that labelling tools import. Each writer streams into a folder."""

import cmath
import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, TextIO
from urllib.parse import quote
from xml.etree import ElementTree

import yaml

from framework import rle
from framework.annotations.object_fields import key_of
from framework.annotations.predicted import IMAGES, ORIGIN
from framework.annotations.readers.xml_file import XML_SAFE
from framework.annotations.readers.yolo import IMAGE_FOLDERS
from framework.annotations.readers.yolo_rows import SLACK
from framework.runtime.log import logger
from framework.tasks.commands import Record
from framework.tasks.vocabulary import Vocabulary

Size = tuple[int, int]  # height and width


class FormatWriter:
    """Gets each image's records, by its path inside images/, and is then finished.

    Attributes:
        outputs: the files and folders that it writes.
        fields: what it keeps of a record besides the class, the box and its corners.
    """

    outputs: Sequence[str] = ()
    fields: Sequence[str] = ()

    def __init__(self, folder: Path, vocabulary: Vocabulary, files: ExitStack) -> None:
        self._folder, self._vocabulary, self._files = folder, vocabulary, files
        self._label_of = {name: label for label, name in enumerate(vocabulary.classes)}
        self._list: TextIO | None = None
        self._items = 0

    def name_for_copy(self, name: str) -> str:
        """Returns the path inside images/ at which the format's readers can use a copy of the image."""
        *folders, file = name.replace("\\", "_").split("/")  # they take a backslash for Windows' separator
        return "/".join([*folders, f"_{file}" if file.startswith(".") else file])

    def add(self, name: str, size: Size, records: Sequence[Record]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def _append(self, start: str, items: Sequence[Any] = (), end: str = "") -> None:
        """Writes items of the JSON list in the first of `outputs`, which begins with `start`."""
        if self._list is None:
            self._list = self._files.enter_context((self._folder / self.outputs[0]).open("w", encoding="utf-8"))
            self._list.write(start)
        for item in items:
            self._list.write(f"{',' if self._items else ''}\n{json.dumps(item)}")
            self._items += 1
        self._list.write(end)


class CocoWriter(FormatWriter):
    outputs, fields = ("annotations.json",), ("mask", "keypoints")
    _START = f'{{"info": {{"description": "{ORIGIN}"}}, "annotations": ['

    def __init__(self, folder: Path, vocabulary: Vocabulary, files: ExitStack) -> None:
        super().__init__(folder, vocabulary, files)
        self._images: list[dict[str, Any]] = []

    def add(self, name: str, size: Size, records: Sequence[Record]) -> None:
        self._images.append({"id": len(self._images) + 1, "file_name": name, "height": size[0], "width": size[1]})
        self._append(self._START, [self._annotation(each, at) for at, each in enumerate(records, self._items + 1)])

    def finish(self) -> None:
        points = {"keypoints": self._vocabulary.keypoints, "skeleton": []} if self._vocabulary.keypoints else {}
        categories = [{"id": label + 1, "name": name, **points} for name, label in self._label_of.items()]
        rest = json.dumps({"images": self._images, "categories": categories})
        self._append(self._START, end=f"\n], {rest.removeprefix('{')}\n")

    def _annotation(self, record: Record, number: int) -> dict[str, Any]:
        x1, y1, x2, y2 = record["box"]
        annotation = {
            "id": number,
            "image_id": len(self._images),
            "category_id": self._label_of[record["label"]] + 1,
            "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
            "area": round((x2 - x1) * (y2 - y1), 3),
            "iscrowd": 0,
            "segmentation": [],  # CVAT's importer needs the key
            "score": record["score"],
        }
        if "corners" in record:
            first, second, _, last = (complex(*corner) for corner in record["corners"])
            area = round(abs(second - first) * abs(last - first), 3)
            annotation |= {"segmentation": [[value for corner in record["corners"] for value in corner]], "area": area}
        if "mask" in record and (area := rle.area(dict(record["mask"]))):
            annotation |= {"segmentation": record["mask"], "area": area}
        if "keypoints" in record:
            points = [[x, y, 2] if flag else [0, 0, 0] for x, y, flag in record["keypoints"]]
            annotation["keypoints"] = [value for point in points for value in point]
            annotation["num_keypoints"] = sum(point[2] > 0 for point in points)
        if fields := {key_of(name): record[name] for name in self._vocabulary.object_fields if name in record}:
            annotation["attributes"] = fields
        return annotation


class YoloWriter(FormatWriter):
    outputs = ("data.yaml", "labels")
    _has_warned = False

    def name_for_copy(self, name: str) -> str:
        """Also renames any folder `images`, since the last of that name in a path is replaced to find the labels."""
        *folders, file = super().name_for_copy(name).split("/")
        return "/".join([*(f"{each}_" if each.lower() in IMAGE_FOLDERS else each for each in folders), file])

    def add(self, name: str, size: Size, records: Sequence[Record]) -> None:
        if IMAGES in name.split("/") and not self._has_warned:
            self._has_warned = True
            logger.warning(f"Ultralytics will not find the labels of {IMAGES}/{name}. Rename the inner `{IMAGES}`.")
        rows = []
        for record in records:
            x1, y1, x2, y2 = _as_fractions(record["box"], size)
            values = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            if "corners" in record:  # not cut to the image, which would leave no rectangle
                points = _as_fractions([value for corner in record["corners"] for value in corner], size)
                values = [min(max(value, -SLACK), 1 + SLACK) for value in points]
            rows.append(" ".join([str(self._label_of[record["label"]]), *(f"{each:.8f}" for each in values)]) + "\n")
        file = self._folder / "labels" / PurePosixPath(name).with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(rows))

    def finish(self) -> None:
        # Ultralytics needs a `val`. One that names the training images counts here as none.
        project = {"train": IMAGES, "val": IMAGES, "names": dict(enumerate(self._vocabulary.classes))}
        text = yaml.safe_dump(project, allow_unicode=True, sort_keys=False)
        (self._folder / "data.yaml").write_text(f"# {ORIGIN}\n{text}", encoding="utf-8")


class LabelStudioWriter(FormatWriter):
    """Writes tasks with pre-annotations, whose images are served as local files, and the labelling interface."""

    outputs = ("label_studio.json", "label_config.xml")

    def add(self, name: str, size: Size, records: Sequence[Record]) -> None:
        regions = []
        for number, record in enumerate(records):
            x1, y1, x2, y2 = (100 * each for each in _as_fractions(record["box"], size))
            value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
            if "corners" in record:  # Label Studio turns a rectangle clockwise about its first corner
                first, second, _, last = (complex(*corner) for corner in record["corners"])
                shares = _as_fractions([first.real, first.imag, abs(second - first), abs(last - first)], size)
                degrees = math.degrees(cmath.phase(second - first)) % 360
                value = dict(zip(value, [*(100 * each for each in shares), degrees], strict=True))
            regions.append(
                {
                    "id": f"box{number}",
                    "type": "rectanglelabels",
                    "from_name": "label",
                    "to_name": "image",
                    "original_width": size[1],
                    "original_height": size[0],
                    "image_rotation": 0,
                    "score": record["score"],
                    "value": value | {"rectanglelabels": [record["label"].translate(XML_SAFE)]},
                }
            )
        url = f"/data/local-files/?d={quote(f'{IMAGES}/{name}', errors='surrogateescape')}"
        self._append(
            "[", [{"data": {"image": url}, "predictions": [{"model_version": "visionrig", "result": regions}]}]
        )

    def finish(self) -> None:
        self._append("[", end="\n]\n")
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image")
        labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
        for name in self._vocabulary.classes:
            ElementTree.SubElement(labels, "Label", value=name.translate(XML_SAFE))
        ElementTree.indent(view)
        ElementTree.ElementTree(view).write(self._folder / self.outputs[1], encoding="utf-8")


WRITERS: dict[str, type[FormatWriter]] = {"coco": CocoWriter, "yolo": YoloWriter, "label-studio": LabelStudioWriter}


def _as_fractions(values: Sequence[float], size: Size) -> list[float]:
    """Divides x, y, x, y, ... by the image's width and height."""
    return [value / side for value, side in zip(values, size[::-1] * (len(values) // 2), strict=True)]
