"""Checks that a model can overfit one batch, and then predicts it in evaluation mode."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from framework.errors import UserError
from framework.runtime.log import progress_bar
from framework.solver.optimizers import adam
from framework.solver.param_groups import Decay, parameter_groups
from framework.structures import map_tensors
from framework.workbench.check_model.subject import Subject

_LEARNING_RATES = (1e-3, 1e-4)
_STEPS, _WARMUP, _EVAL_PERIOD = 200, 10, 10
_ENOUGH = 0.8  # of what the task's `count_correct` counts


@dataclass(frozen=True)
class _Attempt:
    """Holds the outcome of training at one learning rate. `correct` is `count_correct`'s result, if there is one."""

    lr: float
    steps: int
    first_loss: float
    last_loss: float
    correct: tuple[int, int] | None

    @property
    def has_halved_loss(self) -> bool:
        return self.last_loss < self.first_loss - abs(self.first_loss) / 2

    @property
    def has_learnt(self) -> bool:
        if self.correct is None:
            return math.isfinite(self.last_loss) and self.has_halved_loss
        return self.correct[0] >= _ENOUGH * self.correct[1] and self.last_loss < self.first_loss

    def describe(self, unit: str, detail: str = "") -> str:
        count = "{} of {} {} after ".format(*self.correct, unit) if self.correct else ""
        return f"{count}{self.steps} steps{detail}; the loss went from {self.first_loss:.3g} to {self.last_loss:.3g}"


def check_overfitting(subject: Subject) -> str:
    """Trains with Adam, and not with the config's optimizer, whose learning rate suits another batch and length."""
    start, attempts, task = copy.deepcopy(subject.model.state_dict()), [], subject.task
    _switch_off_dropout(subject.model)
    for lr in _LEARNING_RATES[::-1] if _LEARNING_RATES[-1] >= subject.cfg.SOLVER.BASE_LR else _LEARNING_RATES:
        subject.model.load_state_dict(start)
        attempts.append(attempt := _overfit(subject, lr))
        if attempt.has_learnt:
            return attempt.describe(task.overfit_unit)
    subject.model.load_state_dict(start)
    best = min(attempts, key=lambda each: each.last_loss if math.isfinite(each.last_loss) else math.inf)
    seen = best.describe(task.overfit_unit, f" of Adam at {best.lr:g}")
    if not best.has_halved_loss:
        raise UserError(
            f"{seen}. Check that the loss compares each image's outputs with its own targets, that it gets logits, "
            "and that no layer wipes out the signal."
        )
    raise UserError(
        f"{seen}. It learns in training, but evaluation does not show it. Check that {task.overfit_advice}."
    )


def _switch_off_dropout(model: nn.Module) -> None:
    """Sets dropout to 0, since it hinders overfitting. Attention layers keep theirs as a plain number."""
    for module in model.modules():
        if isinstance(module, _DropoutNd):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def _overfit(subject: Subject, lr: float) -> _Attempt:
    weights = [weight for weight in subject.model.parameters() if weight.requires_grad]
    groups = parameter_groups(subject.model, lr, subject.cfg.SOLVER.BACKBONE_MULTIPLIER, Decay())[0]
    if own := [weight for weight in subject.step_parameters() if weight.requires_grad]:
        weights += own
        groups.append({"params": own, "param_names": ["step"] * len(own)})
    optimizer, history = adam(groups, lr, betas=(0.9, 0.99)), []
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARMUP, total_iters=_WARMUP - 1)
    with progress_bar("Overfitting", _STEPS) as bar:
        for step in range(1, _STEPS + 1):
            optimizer.zero_grad()
            total = torch.stack([loss.sum() for loss in subject.compute_losses(subject.batch).values()]).sum()
            history.append(total.item())
            if not math.isfinite(history[-1]):
                return _Attempt(lr, step, history[0], history[-1], None)
            total.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            warmup.step()
            bar.update()
            if step % _EVAL_PERIOD == 0:
                attempt = _Attempt(lr, step, history[0], min(history[-3:]), _count_correct(subject))
                if attempt.has_learnt:
                    break
    return attempt


def _count_correct(subject: Subject) -> tuple[int, int] | None:
    if not subject.task.implements("count_correct"):
        return None
    _refresh_batchnorm(subject)
    return subject.task.count_correct(*subject.predict(subject.test_batch))


@torch.no_grad()
def _refresh_batchnorm(subject: Subject) -> None:
    """Sets BatchNorm's running statistics to this batch's. They would trail the weights by dozens of steps."""
    momenta = {layer: layer.momentum for layer in subject.model.modules() if isinstance(layer, _BatchNorm)}
    if any(layer.training for layer in momenta):
        for layer in momenta:
            layer.momentum = 1.0
        subject.model(*map_tensors(torch.clone, tuple(subject.batch)))
        for layer, momentum in momenta.items():
            layer.momentum = momentum
