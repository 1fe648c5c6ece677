"""The built-in dataset for multi-label classifiers."""

from pathlib import Path
from typing import Annotated

import numpy as np

from framework.annotations.builder import Wanted
from framework.annotations.ground_truth import Labels
from framework.annotations.layouts import recognise
from framework.data.datasets.holdout import HoldOut
from framework.data.datasets.indexed import IndexedDataset
from framework.registry import DATASETS, Supplied
from framework.runtime.log import logger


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
        labels = Labels(self.index)
        self.classes, self._labels = labels.classes, labels.labels
        self.used_classes = [self.classes[label] for label in np.unique(self._labels)]
        self.is_annotated = bool(len(self._labels))
        logger.info(f"{self.index.source}: {len(self):,} images, with {len(self.used_classes):,} different labels.")

    def target(self, position: int) -> list[int]:
        return np.unique(self._labels[self.index.rows(position)]).tolist()

    labels_of = target
