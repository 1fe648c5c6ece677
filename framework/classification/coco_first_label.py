"""COCO as a classification dataset."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from framework import (
    DATASETS,
    HoldOut,
    Index,
    IndexedDataset,
    NoLayout,
    Supplied,
    UserError,
    Wanted,
    logger,
    recognise,
    some_of,
)

MAX_CATEGORY_ID = 100_000


def _has_objects(root: Path, layout: str) -> bool:
    with suppress(NoLayout):
        return any(root.glob("annotations/instances_*.json")) or recognise(root, None, layout).has_objects
    return False


@DATASETS.register("coco_first_label", folder="coco", recognises=_has_objects)
class CocoFirstLabel(IndexedDataset):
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
        holdout: Annotated[HoldOut | None, Supplied()] = None,
        layout: Annotated[str, Supplied("DATASETS.FORMAT")] = "",
    ) -> None:
        hint = f"`visionrig download coco` fetches COCO, and --data names a folder with annotations/ and {split}/."
        if annotations and not annotations.is_file():
            raise UserError(f"There is no annotation file {annotations}.")
        if images and not images.is_dir():
            raise UserError(f"There is no image folder {images}.")
        try:
            found = recognise(annotations or root, "detection", "" if annotations else layout)
        except NoLayout as error:
            raise UserError(f"{error}\n{hint}") from None
        # The recipe's own year says nothing of other data.
        is_dated = any(re.search(r"\d{4}$", name) for name in found.splits) and not found.data.file
        split = "all" if annotations else split if is_dated else split.removesuffix("2017")
        super().__init__(found, split, Wanted(shapes=False, images=images), holdout)
        self.classes = list(training_classes) if training_classes else _raw_classes(self.index, self.index.source)
        self._labels = _first_labels(self.index, self.classes, self.index.source)
        rule = "an image's label is the category of its first annotation, or 0 if it has none"
        logger.info(f"{self.index.source}: {f'{len(self):,} images' if training_classes else rule}.")

    def target(self, position: int) -> int:
        return int(self._labels[position])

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
