"""The default step function, and building the one that a config names."""

from typing import Any

import torch
from torch import Tensor, nn

from framework.config.node import Config
from framework.engine.updater import StepFunction
from framework.registry import STEPS
from framework.registry.component import Component


@STEPS.register("train_step")
def train_step(model: nn.Module, batch: tuple[Any, Any]) -> dict[str, Tensor]:
    """Calls the model on the images and their targets, and returns its named losses."""
    images, targets = batch
    return model(images, targets)


def build_step(cfg: Config, classes: list[str], device: torch.device) -> StepFunction:
    return Component(STEPS, cfg.SOLVER.STEP).build(cfg, num_classes=len(classes), classes=classes, device=device)
