"""The default step function."""

from typing import Any

from torch import Tensor, nn

from framework.registry import STEPS


@STEPS.register("train_step")
def train_step(model: nn.Module, batch: tuple[Any, Any]) -> dict[str, Tensor]:
    """Calls the model on the images and their targets, and returns its named losses."""
    images, targets = batch
    return model(images, targets)
