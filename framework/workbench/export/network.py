"""A trained model as an ONNX file shows it: from pixels to named tensors."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.roi_heads import RoIHeads

from framework.data.build import pixel_format
from framework.errors import UserError
from framework.structures import ImageBatch
from framework.tasks.build import task_of
from framework.workbench.trained import Trained

Outputs = dict[str, Tensor]

_FIRST = ("boxes", "labels", "scores")


class Network(nn.Module):
    """Takes float (N, C, H, W) pixels. A detector takes one image, so that its outputs are plain tensors.

    `threshold` is the lowest score that a detector keeps, or None where the model has no known place for it.
    """

    def __init__(self, trained: Trained, normalises: bool) -> None:
        super().__init__()
        self.model, self.detects, self.normalises = trained.model, task_of(trained.cfg).detects, normalises
        pixels = pixel_format(trained.cfg, "the export")
        self._mean, self._std = (torch.tensor(each).float().view(-1, 1, 1) for each in (pixels.mean, pixels.std))
        self._layout = pixels.memory_format
        self._filters: list[Any] = [
            each for each in self.model.modules() if isinstance(each, FCOS | RetinaNet | RoIHeads)
        ]
        self.threshold = float(self._filters[0].score_thresh) if self.detects and len(self._filters) == 1 else None
        self.eval()

    def forward(self, images: Tensor, threshold: Tensor | float | None = None) -> Outputs:
        if self.normalises:
            images = (images - self._mean) / self._std
        # A copy, since a model may work in place.
        images = images.clone(memory_format=self._layout)
        if not self.detects:
            return _logits(self.model(images))
        options = {"box_masks": True} if "box_masks" in inspect.signature(self.model.forward).parameters else {}
        with self._keeping_over(threshold):
            return _detections(self.model(ImageBatch(images, [(images.shape[2], images.shape[3])]), **options))

    @contextmanager
    def _keeping_over(self, threshold: Tensor | float | None) -> Iterator[None]:
        if threshold is None:
            yield
            return
        self._filters[0].score_thresh = threshold
        try:
            yield
        finally:
            self._filters[0].score_thresh = self.threshold


def _logits(output: Any) -> Outputs:
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise UserError("In evaluation a classifier returns a tensor of logits, of the shape (images, classes).")
    return {"logits": output}


def _detections(output: Any) -> Outputs:
    found = output[0] if isinstance(output, list | tuple) and len(output) == 1 else None
    if not isinstance(found, dict) or not all(isinstance(found.get(name), Tensor) for name in _FIRST):
        raise UserError("In evaluation a detector returns for each image a dict of tensors: boxes, labels and scores.")
    return {name: found[name] for name in (*_FIRST, *found) if isinstance(found[name], Tensor)}
