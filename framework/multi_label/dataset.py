"""The built-in dataset for multi-label classifiers."""

from pathlib import Path
from typing import Annotated

import numpy as np

from framework import DATASETS, HoldOut, IndexedDataset, Supplied, Wanted, logger, recognise


@DATASETS.register("multi_label", folder="coco")
class MultiLabelDataset(IndexedDataset):
    """An image and its labels: its tags or, in a layout of boxes, the classes of its objects."""

    def __init__(
        self,
        root: Path,
        split: str = "train",
        images: Path | None = None,
        holdout: Annotated[HoldOut | None, Supplied()] = None,
        layout: Annotated[str, Supplied("DATASETS.FORMAT")] = "",
    ) -> None:
        super().__init__(recognise(root, None, layout), split, Wanted(shapes=False, images=images), holdout)
        self.classes, self._labels = self.truth.classes, self.truth.labels
        self.used_classes = [self.classes[label] for label in np.unique(self._labels)]
        self.is_annotated = bool(len(self._labels))
        logger.info(f"{self.index.source}: {len(self):,} images, with {len(self.used_classes):,} different labels.")

    def target(self, position: int) -> list[int]:
        return np.unique(self._labels[self.index.rows(position)]).tolist()

    labels_of = target
