"""The built-in dataset for classifiers."""

from pathlib import Path
from typing import Annotated

import numpy as np

from framework import (
    DATASETS,
    HoldOut,
    IndexedDataset,
    Supplied,
    UserError,
    Wanted,
    logger,
    recognise,
)


@DATASETS.register("classification")
class ClassificationDataset(IndexedDataset):
    """An image and its class: a split of a folder in any layout of classes."""

    def __init__(
        self,
        root: Path,
        split: str = "train",
        images: Path | None = None,
        holdout: Annotated[HoldOut | None, Supplied()] = None,
        layout: Annotated[str, Supplied("DATASETS.FORMAT")] = "",
    ) -> None:
        found = recognise(root, "classification", layout)
        if found.has_objects:
            raise UserError(
                f"{root} has boxes, in the layout {found.entry.name}, and no class for each image. "
                "Choose a detector's recipe, such as fcos_r18_small."
            )
        super().__init__(found, split, Wanted(shapes=False, images=images), holdout)
        self.require_one_label()
        self.classes, self.labels = self.truth.classes, self.truth.labels
        self.used_classes = [self.classes[label] for label in np.unique(self.labels)]
        logger.info(f"{self.index.source}: {len(self):,} images.")

    def target(self, position: int) -> int:
        return int(self.labels[position])

    def labels_of(self, position: int) -> list[int]:
        return [int(self.labels[position])]
