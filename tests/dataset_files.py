"""One dataset, written in each layout. Its images are (name, width, height, [(class, x1, y1, x2, y2), ...])."""

import csv
import json
import os
import zlib
from pathlib import Path
from types import SimpleNamespace
from xml.sax.saxutils import escape

import yaml
from PIL import Image

from framework import HoldOut
from framework.annotations.trained_split import Split
from framework.classification.dataset import ClassificationDataset
from framework.detection.data.dataset import DetectionDataset
from framework.detection.data.outlines import with_bitmaps

CLASSES = ["żaba", "007", "no"]
IMAGES = [
    ("a b", 40, 30, [("żaba", 1, 2, 11.5, 12), ("007", 20, 10, 40, 30)]),
    ("é", 32, 48, [("no", 0, 0, 8, 16)]),
    ("3", 20, 20, []),
]
LABELLED = {"a b": "żaba", "é": "007", "3": "no", "4": "no"}


def write_image(path, width=24, height=20, **options):
    """No two paths give the same pixels."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = tuple(zlib.crc32(os.fsencode(path)).to_bytes(4)[:3])
    Image.new("RGB", (width, height), colour).save(path, **options)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_images(folder, images=IMAGES):
    for name, width, height, _ in images:
        write_image(Path(folder, f"{name}.png"), width, height)


def write_coco(file, folder, images=IMAGES, classes=CLASSES, prefix=""):
    write_images(folder, images)
    objects = [(number, *each) for number, image in enumerate(images) for each in image[3]]
    content = {
        "images": [
            {"id": number, "file_name": f"{prefix}{name}.png", "width": width, "height": height}
            for number, (name, width, height, _) in enumerate(images)
        ],
        "annotations": [
            {"image_id": number, "category_id": classes.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, name, x1, y1, x2, y2 in objects
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
    }
    write(file, json.dumps(content, ensure_ascii=False))


def write_voc(xml_folder, folder, images=IMAGES, image_set=None):
    write_images(folder, images)
    for name, width, height, objects in images:
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        listed = "".join(
            f"<object><name>{escape(label)}</name><bndbox>{corners.format(*box)}</bndbox></object>\n"
            for label, *box in objects
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        write(Path(xml_folder, f"{name}.xml"), f"<annotation>\n{size}\n{listed}</annotation>\n")
    if image_set:
        write(image_set, "".join(f"{name}\n" for name, *_ in images))


def write_yolo_labels(label_folder, folder, images=IMAGES, classes=CLASSES):
    write_images(folder, images)
    for name, w, h, objects in images:
        rows = (
            f"{classes.index(label)} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
            for label, x1, y1, x2, y2 in objects
        )
        write(Path(label_folder, f"{name}.txt"), "".join(rows))


def write_yolo(root="d", images=IMAGES, classes=CLASSES):
    write_yolo_labels(f"{root}/labels/train", f"{root}/images/train", images, classes)
    write(f"{root}/data.yaml", yaml.safe_dump({"train": "images/train", "names": classes}, allow_unicode=True))


def write_class_folders(root="d", labelled=LABELLED):
    for name, label in labelled.items():
        write_image(Path(root, label, f"{name}.png"))


def write_table(root="d", labelled=LABELLED, delimiter=","):
    for name in labelled:
        write_image(Path(root, "images", f"{name}.png"))
    with Path(root, "labels.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("file", "label"), *((f"{name}.png", label) for name, label in labelled.items())]
        csv.writer(file, delimiter=delimiter).writerows(rows)


def boxes_in(root="d", split="train", **options):
    """As `expected_boxes` gives them."""
    dataset = open_detection(Path(root), split, **options)
    found = {}
    for position, (image, target) in enumerate(dataset):
        objects = zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True)
        found[Path(dataset.file_name(position)).stem] = (
            *image.size,
            [(dataset.classes[label], *(round(value, 2) for value in box)) for label, box in objects],
        )
    return found


def expected_boxes(images=IMAGES):
    return {name: tuple(rest) for name, *rest in images}


def labels_in(root="d", split="train", **options):
    dataset = open_classification(Path(root), split, **options)
    return {Path(dataset.file_name(place)).stem: dataset.classes[label] for place, (_, label) in enumerate(dataset)}


class _Decoded(DetectionDataset):
    def __getitem__(self, position):
        file, target = super().__getitem__(position)
        return file.open(), with_bitmaps(target)


def open_detection(*arguments, with_masks=False, with_keypoints=False, holdout=0.0, seed=0, **options):
    """Returns the detection dataset as a run would build it, with pixels in place of files and outlines."""
    task = SimpleNamespace(
        fields=[key for key, is_on in (("masks", with_masks), ("keypoints", with_keypoints)) if is_on]
    )
    return _Decoded(*arguments, task=task, holdout=HoldOut(holdout, seed), **options)


def open_classification(*arguments, holdout=0.0, seed=0, earlier=None, **options):
    return ClassificationDataset(*arguments, holdout=HoldOut(holdout, seed, earlier or Split()), **options)
