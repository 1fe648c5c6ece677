"""The check that a model can learn one batch by heart, and then predicts it."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torchvision.ops import box_iou

from framework.errors import UserError
from framework.runtime.log import progress_bar
from framework.solver.optimizers import adam
from framework.solver.param_groups import Decay, parameter_groups
from framework.structures import map_tensors
from framework.workbench.check_model.subject import Subject

_RATES = (1e-3, 1e-4)
_STEPS, _WARMUP, _LOOK_EVERY = 200, 10, 10
_ENOUGH = 0.8  # of the images, or of the objects
_IOU = 0.5


@dataclass(frozen=True)
class _Attempt:
    rate: float
    steps: int
    first_loss: float
    last_loss: float
    right: int
    total: int

    @property
    def has_learnt(self) -> bool:
        return self.right >= _ENOUGH * self.total and self.last_loss < self.first_loss


def check_overfitting(subject: Subject) -> str:
    """With Adam and not the config's optimizer, whose rate is for another batch and length."""
    start, attempts = copy.deepcopy(subject.model.state_dict()), []
    what = "objects found" if subject.task.detects else "images right"
    _switch_off_dropout(subject.model)
    for rate in _RATES[::-1] if _RATES[-1] >= subject.cfg.SOLVER.BASE_LR else _RATES:
        subject.model.load_state_dict(start)
        attempts.append(attempt := _attempt(subject, rate))
        if attempt.has_learnt:
            return f"{attempt.right} of {attempt.total} {what} after {attempt.steps} steps; {_course(attempt)}"
    subject.model.load_state_dict(start)
    best = min(attempts, key=lambda each: each.last_loss if math.isfinite(each.last_loss) else math.inf)
    seen = f"{best.right} of {best.total} {what} after {best.steps} steps of Adam at {best.rate:g}; {_course(best)}."
    if not best.last_loss < best.first_loss / 2:
        raise UserError(
            f"{seen} Check that the loss compares each image's outputs with its own targets, that it gets logits, "
            "and that no layer wipes out the signal."
        )
    hint = (
        "boxes are x1, y1, x2, y2 in the input's pixels, labels start at 0, and the best have the highest scores"
        if subject.task.detects
        else "the logits are those that the loss was given, and the loss has the right sign and labels"
    )
    raise UserError(f"{seen} It learns in training, but evaluation does not show it. Check that {hint}.")


def _switch_off_dropout(model: nn.Module) -> None:
    """It is there to hinder learning by heart. Attention layers, and transformers' own, keep their rate as a number."""
    for module in model.modules():
        if isinstance(module, _DropoutNd):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def _course(attempt: _Attempt) -> str:
    return f"the loss went from {attempt.first_loss:.3g} to {attempt.last_loss:.3g}"


def _attempt(subject: Subject, rate: float) -> _Attempt:
    weights = [weight for weight in subject.model.parameters() if weight.requires_grad]
    groups = parameter_groups(subject.model, rate, subject.cfg.SOLVER.BACKBONE_MULTIPLIER, Decay(None, None, None))
    optimizer, history = adam(groups, rate, betas=(0.9, 0.99)), []
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARMUP, total_iters=_WARMUP - 1)
    with progress_bar("Overfitting", _STEPS) as bar:
        for step in range(1, _STEPS + 1):
            optimizer.zero_grad()
            total = torch.stack([loss.sum() for loss in subject.losses(subject.batch).values()]).sum()
            history.append(total.item())
            if not math.isfinite(history[-1]):
                return _Attempt(rate, step, history[0], history[-1], 0, 1)
            total.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            warmup.step()
            bar.update()
            if step % _LOOK_EVERY == 0:
                attempt = _Attempt(rate, step, history[0], min(history[-3:]), *_right(subject))
                if attempt.has_learnt:
                    break
    return attempt


def _right(subject: Subject) -> tuple[int, int]:
    """In evaluation mode. Of a detector, only as many of its best detections count as there are objects."""
    _settle_statistics(subject)
    predictions = subject.predictions(subject.batch.images)
    targets = map_tensors(torch.Tensor.cpu, subject.batch.targets)
    if not subject.task.detects:
        return int((predictions.argmax(1) == targets).sum()), len(targets)
    right = 0
    for found, target in zip(predictions, targets, strict=True):
        best = found["scores"].argsort(descending=True)[: len(target["labels"])]
        hits = box_iou(target["boxes"], found["boxes"][best]) >= _IOU
        right += int((hits & (target["labels"][:, None] == found["labels"][best])).any(1).sum())
    return right, sum(len(target["labels"]) for target in targets)


@torch.no_grad()
def _settle_statistics(subject: Subject) -> None:
    """BatchNorm's running averages would trail the weights by dozens of steps."""
    momenta = {layer: layer.momentum for layer in subject.model.modules() if isinstance(layer, _BatchNorm)}
    if any(layer.training for layer in momenta):
        for layer in momenta:
            layer.momentum = 1.0
        subject.model(*map_tensors(torch.clone, tuple(subject.batch)))
        for layer, momentum in momenta.items():
            layer.momentum = momentum
