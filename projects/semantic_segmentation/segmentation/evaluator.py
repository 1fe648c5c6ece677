"""Mean intersection over union, from a confusion matrix that each rank fills for its own images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framework import EVALUATORS

from .task import IGNORED


@EVALUATORS.register("mean_iou")
class MeanIou:
    """Gives mIoU, the pixel accuracy and each class's IoU in percent, over all pixels of the original images.

    A class that is neither true nor predicted anywhere has no IoU, and is left out of the mean.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.metrics = self.higher_is_better = ("mIoU", "pixel_accuracy", *(f"IoU-{name}" for name in classes))
        self._counts = torch.zeros(len(classes), len(classes), dtype=torch.int64)  # by true and predicted label

    def process(self, predictions: list[dict[str, Tensor]], targets: list[dict[str, Tensor]]) -> None:
        for found, true in zip(predictions, targets, strict=True):
            pairs = (true["labels"].long() * len(self._counts) + found["labels"])[true["labels"] != IGNORED]
            self._counts += pairs.bincount(minlength=self._counts.numel()).view_as(self._counts)

    # With these two methods, only the matrix travels to rank 0, and no image's labels do.
    def state_dict(self) -> dict[str, Tensor]:
        return {"counts": self._counts}

    def merge(self, state: dict[str, Tensor]) -> None:
        self._counts += state["counts"]

    def compute(self) -> dict[str, float | None]:
        counts = self._counts.double()
        ious = 100 * counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())
        values = [ious.nanmean(), 100 * counts.trace() / counts.sum(), *ious]
        return {name: None if value.isnan() else value.item() for name, value in zip(self.metrics, values, strict=True)}
