"""Step functions that blend a classifier's images, and give it each class's share as the target."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from framework.engine.train_step import train_step
from framework.errors import UserError
from framework.registry import STEPS
from framework.structures import Batch

Step = Annotated[Callable[[nn.Module, Any], Any] | None, STEPS]  # gets the mixed batch, in place of the model itself


@STEPS.register("mixup")
def mixup(
    model: nn.Module, batch: Any, num_classes: int, alpha: float = 0.2, p: float = 1.0, step: Step = None
) -> dict[str, Tensor]:
    """MixUp: with the probability `p`, each image is blended with another, by a share from Beta(alpha, alpha)."""
    return (step or train_step)(model, _mix(batch, v2.MixUp, num_classes, alpha, p))


@STEPS.register("cutmix")
def cutmix(
    model: nn.Module, batch: Any, num_classes: int, alpha: float = 1.0, p: float = 1.0, step: Step = None
) -> dict[str, Tensor]:
    """CutMix: with the probability `p`, each image gets a rectangle of another."""
    return (step or train_step)(model, _mix(batch, v2.CutMix, num_classes, alpha, p))


@STEPS.register("mixup_or_cutmix")
def mixup_or_cutmix(
    model: nn.Module,
    batch: Any,
    num_classes: int,
    mixup_alpha: float = 0.2,
    cutmix_alpha: float = 1.0,
    p: float = 1.0,
    step: Step = None,
) -> dict[str, Tensor]:
    """One of the two on each step, at even odds."""
    kind, alpha = (v2.MixUp, mixup_alpha) if torch.rand(()) < 0.5 else (v2.CutMix, cutmix_alpha)
    return (step or train_step)(model, _mix(batch, kind, num_classes, alpha, p))


def _mix(batch: Any, kind: Any, num_classes: int, alpha: float, p: float) -> Any:
    images, labels = batch
    if not (isinstance(images, Tensor) and isinstance(labels, Tensor)):
        raise UserError(
            "SOLVER.STEP: MixUp and CutMix are for classifiers, with one view and one tensor of labels. "
            "A detector has the transform `mixup`."
        )
    if alpha <= 0 or not 0 <= p <= 1:
        raise UserError(f"SOLVER.STEP: mixing takes an alpha above 0 and a p from 0 to 1, not {alpha} and {p}.")
    if torch.rand(()) >= p:
        return batch
    mixed = kind(alpha=alpha, num_classes=num_classes)(images, labels)
    return batch.holding(*mixed) if isinstance(batch, Batch) else mixed
