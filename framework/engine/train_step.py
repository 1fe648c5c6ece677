"""The default step function, and building the one that a config names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class NestedSteps:
    """Calls a step function that wraps others. `parts` has them all, outermost first, for the Runner to save."""

    parts: Sequence[StepFunction]

    def __call__(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        return self.parts[0](model, batch)


def build_step(cfg: Config, classes: list[str], device: torch.device) -> StepFunction:
    """Returns the step function of SOLVER.STEP."""
    component = Component(STEPS, cfg.SOLVER.STEP)
    step = component.build(cfg, num_classes=len(classes), classes=classes, device=device)
    parts = [each.built for each in component.walk() if each.registry is STEPS]
    return NestedSteps(parts) if len(parts) > 1 else step
