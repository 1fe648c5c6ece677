"""The default step function, and building the one that a config names."""

from typing import Any

import torch
from torch import Tensor, nn

from framework.components import Component
from framework.config.node import Config
from framework.engine.updater import StepFunction
from framework.registry import STEPS


@STEPS.register("train_step")
def train_step(model: nn.Module, batch: tuple[Any, Any]) -> dict[str, Tensor]:
    """Calls the model on the images and their targets, and returns its named losses."""
    images, targets = batch
    return model(images, targets)


def build_step(cfg: Config, classes: list[str], device: torch.device) -> StepFunction:
    pixels = {"pixel_mean": list(cfg.MODEL.PIXEL_MEAN), "pixel_std": list(cfg.MODEL.PIXEL_STD)}
    return Component(STEPS, cfg.SOLVER.STEP).build(num_classes=len(classes), classes=classes, device=device, **pixels)
