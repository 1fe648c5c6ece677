"""Gives the training set's number of each class to the layers that ask for it, such as a long-tail loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from framework.data.datasets.joined import Dataset


def fill_class_counts(model: nn.Module, training_set: Callable[[], Dataset]) -> nn.Module:
    """Fills the (K,) buffer `class_counts` of each layer whose `needs_class_counts` is true, and returns the model."""
    layers: list[Any] = [layer for layer in model.modules() if getattr(layer, "needs_class_counts", False)]
    if layers:
        of_images = training_set().image_labels("A loss that asks for `class_counts`")
        labels = torch.tensor([label for own in of_images for label in own], dtype=torch.int64)
        for layer in layers:
            layer.class_counts.copy_(labels.bincount(minlength=len(layer.class_counts)))
    return model
