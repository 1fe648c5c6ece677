"""Decides whether a run's model can train on batches of fixed shapes, which hold rows of padding."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from framework import MODELS, UserError, logger

from .models.detector import Detector
from .models.parts.box_coders import num_deltas
from .models.parts.box_losses import box_loss_rows
from .models.rcnn.mask_branch import MaskBranch
from .models.rcnn.roi_stage import RoiStage


def choose_static_shapes(is_required: bool, name: str, step: str, make_model: Callable[[], nn.Module]) -> bool:
    """Returns the value of MODEL.STATIC_SHAPES for the model `name` and the step function `step`, and logs it.

    If it `is_required`, what is only in doubt is let through, and what would learn from the padding is refused.
    """
    target = MODELS.get(name)
    obstacle, doubt = f"the model {name!r} does not take padded targets", None
    may_be_detector = issubclass(target, Detector) if inspect.isclass(target) else True
    if may_be_detector and (is_required or vars(target).get("allows_static_shapes")):
        if isinstance(model := make_model(), Detector):
            obstacle, doubt = next(_obstacles(model), ""), next(_doubts(model, step), None)
    elif may_be_detector:
        obstacle = f"the model {name!r} does not set `allows_static_shapes`"
    if is_required and obstacle:
        raise UserError(f"MODEL.STATIC_SHAPES cannot be true, since {obstacle}. Set it to null or false.")
    if not is_required and (reason := obstacle or doubt):
        logger.info(f"MODEL.STATIC_SHAPES is false, since {reason}. So MODEL.COMPILE makes many graphs.")
        return False
    logger.info("MODEL.STATIC_SHAPES is true: training batches are padded to a few shapes.")
    return True


def _obstacles(model: Detector) -> Iterator[str]:
    """Yields the reasons for which padding would change the model's losses."""
    if hasattr(getattr(model, "head", None), "compute_loss"):
        yield "the head's `compute_loss` cannot be weighed by row"
    for part in model.modules():
        if hasattr(part, "box_loss") and hasattr(part, "coder") and not _is_by_row(part.box_loss, part.coder):
            yield "a box loss does not give each row a value of its own, and so cannot be weighed by row"
        if isinstance(part, RoiStage) and any(isinstance(each, _BatchNorm) for each in part.modules()):
            yield "BatchNorm in a RoI head would take statistics of the padding"


def _doubts(model: Detector, step: str) -> Iterator[str]:
    """Yields the reasons for which fixed shapes might gain nothing, or might mislead a plugin."""
    for stage in (each for each in model.modules() if isinstance(each, RoiStage)):
        if type(stage) is not RoiStage:
            yield f"the RoI stage {type(stage).__name__} may select its own regions"
        if stage.mask is not None and (type(stage.mask) is not MaskBranch or stage.branches):
            yield "a further RoI branch might read the targets' `masks`, which would be packed"
        if stage.keypoint is not None:
            yield "the keypoint head would spend most of its time on padding"
    if step != "train_step":
        yield f"the step function {step!r} might take the targets' padding for objects"


@torch.no_grad()
def _is_by_row(loss: Any, coder: Any) -> bool:
    """Tells whether a box loss returns a value for each row, which does not depend on the other rows."""
    references = torch.tensor([[0.0, 0, 8, 8], [2, 4, 30, 20], [10, 5, 14, 45]])
    deltas = torch.linspace(0.1, 0.9, 3 * num_deltas(coder)).view(3, -1)
    objects = coder.decode(deltas.flip(0), references)
    of_all, of_two = (box_loss_rows(loss, coder, deltas[:n], references[:n], objects[:n]) for n in (3, 2))
    return of_all.shape[:1] == (3,) and of_two.shape == of_all[:2].shape and torch.allclose(of_all[:2], of_two)
