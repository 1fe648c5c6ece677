"""The module that is exported: a trained model with its normalisation, from pixels to named tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.build import pixel_format
from framework.exported.model import without_padding
from framework.workbench.trained import Trained

Outputs = dict[str, Tensor]


class Network(nn.Module):
    """Takes float (N, C, H, W) pixels, and returns the task's `export_outputs`.

    Attributes:
        normalises: whether the pixels run from 0 to 255. Otherwise the test transforms have normalised them.
        is_batched: whether it takes several images, and returns a row for each.
        takes_any_size: false if the model declares `traces_one_size`.
        batch: the number of images that it takes, once `fix_batch` has fixed that, or None.
        threshold: the lowest score that the model keeps, or None where the task finds no such setting.
    """

    def __init__(self, trained: Trained, normalises: bool) -> None:
        super().__init__()
        self.model, self.task, self.normalises = trained.model, trained.task, normalises
        self.is_batched = self.task.export_rows == "batch"
        self.takes_any_size = not getattr(self.model, "traces_one_size", False)
        pixels = pixel_format(trained.cfg, "the export")
        self._mean, self._std = (torch.tensor(each).float().view(-1, 1, 1) for each in (pixels.mean, pixels.std))
        self._memory_format = pixels.memory_format
        # In a list, so that the layer does not become a submodule a second time.
        self._filter: list[Any] = [self.task.find_score_filter(self.model)]
        self.threshold = None if self._filter[0] is None else float(self._filter[0].score_thresh)
        self.batch: int | None = None
        self.eval()

    @property
    def is_padded(self) -> bool:
        """Whether it returns the task's `export_padded_outputs`."""
        return bool(self.batch) and not self.is_batched

    def by_image(self, outputs: Outputs) -> list[Outputs]:
        """Returns each image's rows, from the outputs of a network that is not `is_batched`."""
        return without_padding(outputs) if self.is_padded else [outputs]

    def forward(self, images: Tensor, threshold: Tensor | float | None = None) -> Outputs:
        if self.normalises:
            images = (images - self._mean) / self._std
        # A copy, since a model may work in place.
        images = images.clone(memory_format=self._memory_format)
        with self._use_threshold(threshold):
            return (self.task.export_padded_outputs if self.is_padded else self.task.export_outputs)(self.model, images)

    @contextmanager
    def _use_threshold(self, threshold: Tensor | float | None) -> Iterator[None]:
        if threshold is None:
            yield
            return
        self._filter[0].score_thresh = threshold
        try:
            yield
        finally:
            self._filter[0].score_thresh = self.threshold
