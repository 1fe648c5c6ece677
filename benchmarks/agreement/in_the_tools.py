"""Loads `predict --format`'s folders in Datumaro and label-studio-sdk, corrects a box, and exports the result.

labelling_tools.py runs this with the tools' own Python, which has no Visionrig. The exports go to exports/, and the
`boxes` that each tool has loaded to loaded.json, as {tool and format: {image's stem: [[class, x1, y1, x2, y2], ...]}}.
"""

import json
import logging
import shutil
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

Boxes = dict[str, list[list[Any]]]

SHIFT = 5  # pixels by which the correction moves each box to the right
EXPORTS = ("cvat", "coco_instances", "voc_detection", "yolo")

datumaro: Any = import_module("datumaro")


class _FailOnWarning(logging.Handler):
    """Datumaro only warns of a missing `segmentation`, where CVAT's fork of it fails."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            raise SystemExit(f"The tool warns: {record.getMessage()}")


def boxes_of(dataset: Any) -> Boxes:
    names = dataset.categories()[datumaro.AnnotationType.label]
    return {
        Path(item.id).name: [
            [names[each.label].name, *map(float, each.points)]
            for each in item.annotations
            if each.type == datumaro.AnnotationType.bbox
        ]
        for item in dataset
    }


def load_in_datumaro(folder: Path) -> dict[str, Boxes]:
    # Datumaro takes a COCO file only from a folder annotations/.
    moved = shutil.copytree(folder / "coco", folder / "coco for Datumaro")
    (moved / "annotations").mkdir()
    (moved / "annotations.json").rename(moved / "annotations/instances_default.json")
    logging.getLogger().addHandler(handler := _FailOnWarning())
    coco = datumaro.Dataset.import_from(str(moved), "coco_instances")
    loaded = {"Datumaro, coco": boxes_of(coco)}
    logging.getLogger().removeHandler(handler)
    loaded["Datumaro, yolo"] = boxes_of(datumaro.Dataset.import_from(str(folder / "yolo"), "yolo"))
    items = []
    for item in coco:
        boxes = [each for each in item.annotations if each.type == datumaro.AnnotationType.bbox]
        shifted = [datumaro.Bbox(each.x + SHIFT, each.y, each.w, each.h, label=each.label) for each in boxes]
        image = datumaro.Image.from_file(str(next((folder / "coco/images").glob(f"{item.id}.*"))), size=item.media.size)
        items.append(item.wrap(annotations=shifted, subset="train", media=image))
    corrected = datumaro.Dataset.from_iterable(items, categories=coco.categories())
    for name in EXPORTS:
        options = {"label_map": "source"} if name.startswith("voc") else {}
        corrected.export(str(folder / "exports" / f"Datumaro's {name}"), name, save_media=False, **options)
    return loaded


def load_in_label_studio(folder: Path) -> dict[str, Boxes]:
    config = (folder / "label-studio/label_config.xml").read_text(encoding="utf-8")
    tasks = json.loads((folder / "label-studio/label_studio.json").read_bytes())
    interface = import_module("label_studio_sdk.label_interface").LabelInterface(config)
    interface.validate()
    for number, task in enumerate(tasks):
        if errors := interface.validate_prediction(task["predictions"][0], return_errors=True):
            raise SystemExit(f"label-studio-sdk refuses the prediction for {task['data']}: {errors}")
        task |= {"id": number, "annotations": [{"result": task["predictions"][0]["result"], "completed_by": 1}]}
    (accepted := folder / "accepted.json").write_text(json.dumps(tasks))
    converter = import_module("label_studio_sdk.converter").Converter(config, str(folder), download_resources=False)
    converter.convert(str(accepted), str(folder / "converted"), "COCO", is_dir=False)
    coco = json.loads((folder / "converted/result.json").read_bytes())
    stems = {each["id"]: Path(unquote(each["file_name"])).stem for each in coco["images"]}
    names = {each["id"]: each["name"] for each in coco["categories"]}
    boxes: Boxes = {stem: [] for stem in stems.values()}
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        boxes[stems[each["image_id"]]].append([names[each["category_id"]], x, y, x + width, y + height])
    return {"label-studio-sdk, label-studio": boxes}


if __name__ == "__main__":
    top = Path(sys.argv[1])
    versions = {name: metadata.version(name) for name in ("datumaro", "label-studio-sdk")}
    loaded = {"versions": versions, "boxes": load_in_datumaro(top) | load_in_label_studio(top)}
    (top / "loaded.json").write_text(json.dumps(loaded))
