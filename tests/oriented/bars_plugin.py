"""A detector that finds the bars of bars.py by their colour."""

import numpy as np
import torch
from torch import nn

from framework import MODELS
from tests.oriented.bars import outlines


@MODELS.register("bar_finder", task="oriented")
class BarFinder(nn.Module):
    """Right by construction in its input's pixels, so any error is the framework's."""

    def __init__(self, classes):
        super().__init__()
        self.channels = [["red", "green", "blue"].index(name) for name in classes]
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, images, targets=None):
        if self.training:
            return {"loss": self.unused.square()}
        return [self.find(image[:, :h, :w]) for image, (h, w) in zip(images.tensors, images.sizes, strict=True)]

    def find(self, image):
        found = [outlines(image[channel] > 0.2) for channel in self.channels]
        corners = torch.tensor(np.concatenate(found), dtype=torch.float32)
        labels = torch.arange(len(found)).repeat_interleave(torch.tensor(list(map(len, found))))
        boxes = torch.cat([corners.amin(1), corners.amax(1)], 1)
        return {"boxes": boxes, "labels": labels, "scores": torch.full((len(labels),), 0.9), "corners": corners}
