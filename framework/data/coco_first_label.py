"""COCO as a classification dataset."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framework.annotations.coco_json import read_coco
from framework.annotations.index import Index
from framework.data.images import read_image
from framework.errors import UserError, some_of
from framework.log import logger
from framework.registry import DATASETS

MAX_CATEGORY_ID = 100_000


@DATASETS.register("coco_first_label", folder="coco")
class CocoFirstLabel:
    """COCO images, each labelled with the category id of its first annotation, or 0 if it has none.

    Labels are the file's raw ids, so there is a class for every number up to the largest. Where there are
    `training_classes`, this file's categories are joined to them by name.
    """

    def __init__(
        self,
        root: Path,
        split: str = "train2017",
        images: Path | None = None,
        annotations: Path | None = None,
        training_classes: Sequence[str] | None = None,
    ) -> None:
        hint = f"`visionrig download coco` fetches COCO, and --data names a folder with annotations/ and {split}/."
        file = annotations or root / "annotations" / f"instances_{split}.json"
        folder = images or (root / "images" / split if (root / "images" / split).is_dir() else root / split)
        if not file.is_file():
            raise UserError(f"There is no annotation file {file}. {'' if annotations else hint}")
        if not folder.is_dir():
            raise UserError(f"There is no image folder {folder}. {'' if images else hint}")
        self._index = read_coco(file, folder)
        self.classes = list(training_classes) if training_classes else _raw_classes(self._index, file)
        self._labels = _first_labels(self._index, self.classes, file)
        self.fingerprint = hashlib.sha256(self._index.files.buffer + self._labels.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, position: int) -> tuple[Image.Image, int]:
        return read_image(self._index.path(position), self._index.size(position)), int(self._labels[position])

    def file_name(self, position: int) -> str:
        return str(self._index.path(position))

    def labels_of(self, position: int) -> list[int]:
        return [int(self._labels[position])]


def _raw_classes(index: Index, file: Path) -> list[str]:
    largest = max(index.categories)
    if largest > MAX_CATEGORY_ID:
        raise UserError(
            f"{file}: the category id {largest} is over {MAX_CATEGORY_ID:,}, the limit where each id up to the "
            "largest is an output of the model. Renumber the categories."
        )
    return [index.categories.get(label, f"(unused {label})" if label else "(none)") for label in range(largest + 1)]


def _first_labels(index: Index, classes: list[str], file: Path) -> NDArray[np.int64]:
    by_name = {name: label for label, name in enumerate(classes)}
    used = {category_id: index.categories[category_id] for category_id in np.unique(index.category_ids).tolist()}
    if unknown := sorted(set(used.values()) - by_name.keys()):
        raise UserError(f"{file} has annotations of classes that training does not declare: {some_of(unknown)}.")
    label_of = {
        category_id: category_id if classes[category_id : category_id + 1] == [name] else by_name[name]
        for category_id, name in used.items()
    }
    has_objects = np.diff(index.starts) > 0
    first_ids = index.category_ids[index.starts[:-1][has_objects]]
    labels = np.zeros(len(index), dtype=np.int64)
    labels[has_objects] = [label_of[category_id] for category_id in first_ids.tolist()]
    if 0 in label_of.values() and not has_objects.all():
        logger.warning(
            f"{file}: {(~has_objects).sum()} images have no annotation and get label 0, "
            f"which is also the class {classes[0]!r}."
        )
    return labels
