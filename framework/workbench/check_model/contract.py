"""The checks of what a model takes and returns. Each returns what it saw, or raises a UserError with the fix."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.annotations.holdout import Split
from framework.distributed.strategy import find_used_parameters
from framework.errors import UserError, some_of
from framework.modeling.build import build_trained_model
from framework.structures import Batch, map_tensors
from framework.weights.weight_file import read_weights, write_weights
from framework.workbench.check_model.subject import Subject

_TOLERANCE = 1e-3  # of the largest value, since kernels depend on the batch's size


def check_losses(subject: Subject) -> str:
    losses = subject.losses(subject.own_batch, autocast=True)
    _require_finite(losses, "on the first batch", "Look for a division by zero, or the log or root of a value at 0.")
    if cut := [name for name, loss in losses.items() if not loss.requires_grad]:
        raise UserError(
            f"No gradient flows from {some_of(cut)}. Compute each loss from the model's outputs with no .item(), "
            ".detach(), argmax or torch.tensor(...) on the way. To log a figure, use a hook's add_scalar."
        )
    return ", ".join(f"{name} {loss.item():.3g}" for name, loss in losses.items())


def check_predictions(subject: Subject) -> str:
    images = subject.batch.images
    first = subject.predictions(images)
    seen = _described_objects(first) if subject.task.detects else _described_logits(subject, first)
    subject.predictions(images, autocast=True)
    if not _agree(first, subject.predictions(images)):
        raise UserError(
            "The same images gave other predictions the second time. Use nn.Dropout, or pass training=self.training "
            "to functional.dropout, and draw no random numbers in evaluation."
        )
    if not subject.task.detects and not _agree(first[-1:], subject.predictions(images[-1:])):
        raise UserError(
            "An image's logits depend on the others in its batch, or a batch of one changes their shape. Look for a "
            "mean, softmax, view or attention over dimension 0, or a squeeze() with no dimension."
        )
    return seen


def _described_logits(subject: Subject, logits: Any) -> str:
    expected = (subject.batch.size, len(subject.vocabulary.classes))
    if not isinstance(logits, Tensor) or logits.shape != expected:
        given = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UserError(
            f"In evaluation it returns {given}. Return logits of the shape {expected}, with the width taken from "
            "the constructor's `num_classes`."
        )
    if not logits.isfinite().all():
        raise UserError("The logits are not finite. Look for a division by zero, or weights that are not initialised.")
    if (logits >= 0).all() and torch.allclose(logits.sum(1), logits.new_ones(()), atol=1e-4):
        raise UserError("It returns probabilities. Take the softmax out: cross_entropy and evaluation apply their own.")
    return f"logits of the shape {expected}"


def _described_objects(found: list[dict[str, Any]]) -> str:
    scores = torch.cat([each["scores"].flatten() for each in found])
    if len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
        raise UserError(f"Scores run from {scores.min():.3g} to {scores.max():.3g}. Give 0 to 1, by a sigmoid say.")
    return f"{len(scores)} detections in {len(found)} images"


def check_gradients(subject: Subject) -> str:
    unused = _without_gradient(subject, subject.losses(subject.batch))
    if unused and not subject.cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS:
        raise UserError(
            f"These parameters get no gradient: {some_of(unused)}. Use their layers in forward, remove them, or freeze "
            "them by requires_grad_(False). If they serve only some steps, set DISTRIBUTED.FIND_UNUSED_PARAMETERS true."
        )
    count = sum(weight.requires_grad for weight in subject.model.parameters())
    return f"{count - len(unused)} of {count} trained tensors get one"


def _without_gradient(subject: Subject, losses: dict[str, Tensor]) -> list[str]:
    model, total = subject.model, torch.stack([loss.sum() for loss in losses.values()]).sum()
    if not total.requires_grad:
        return [name for name, weight in model.named_parameters() if weight.requires_grad]
    if strays := [
        tuple(each.shape) for each in find_used_parameters(total) - {*model.parameters()} if _is_weight(each)
    ]:
        raise UserError(
            f"The loss depends on {len(strays)} weights that are not the model's parameters, so they would be neither "
            f"trained nor saved: of the shapes {some_of(sorted(strays))}. Make layers in __init__, and keep them in an "
            "nn.ModuleList or nn.ModuleDict, not in a list or dict."
        )
    model.zero_grad()
    total.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    if broken := [name for name, each in gradients.items() if each is not None and not each.isfinite().all()]:
        raise UserError(
            f"The gradients of {some_of(broken)} are not finite. Add a small number under a root or log, and keep "
            "infinities out of both branches of torch.where."
        )
    return [name for name, each in gradients.items() if each is None]


def _is_weight(leaf: Tensor) -> bool:
    """A step may ask for the gradient of its images."""
    return isinstance(leaf, torch.nn.Parameter)


def check_no_objects(subject: Subject) -> str:
    images, targets = subject.batch
    names = subject.losses(subject.batch).keys()
    empty = [{key: values[:0] for key, values in target.items()} for target in targets]
    for case, chosen in (("one image has", [empty[0], *targets[1:]]), ("all images have", empty)):
        losses = subject.losses(Batch(images, chosen, len(chosen)))
        where = f"when {case} no objects"
        _require_finite(losses, where, "Take no mean over nothing: divide a sum by max(count, 1).")
        if losses.keys() != names:
            raise UserError(
                f"The losses are {some_of(losses)} {where}, but otherwise {some_of(names)}. Return the same names "
                "always, such as `outputs.sum() * 0` for one with nothing to learn."
            )
        unused = _without_gradient(subject, losses)
    unused = sorted({*unused} - {*_without_gradient(subject, subject.losses(subject.batch))})
    if unused and not subject.cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS:
        raise UserError(
            f"With no objects, {some_of(unused)} get no gradient, which would end a run on several processes. "
            "Give `outputs.sum() * 0` as their loss, and not a constant."
        )
    return "the same losses, all finite"


def check_saving(subject: Subject) -> str:
    """Into a model that was built from other random numbers, so that nothing agrees by chance."""
    other = subject.cfg.thawed()
    other.SEED += 1
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.pth")
        write_weights(file, subject.model, subject.cfg.to_dict(), subject.vocabulary, 0, Split())
        size, loaded = file.stat().st_size, build_trained_model(other, subject.vocabulary, read_weights(str(file)))
    if not _agree(subject.predictions(subject.batch.images), subject.predictions(subject.batch.images, loaded)):
        loose = [
            f"{path}.{name}".lstrip(".")
            for path, module in subject.model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        ]
        suspects = f" These are plain tensors: {some_of(loose)}." if loose else ""
        raise UserError(
            "A model that is loaded from the weight file predicts otherwise, so some state is not in its state_dict. "
            f"Keep it by register_buffer, as an nn.Parameter, or in get_extra_state.{suspects}"
        )
    return f"the same predictions from a file of {size / 1e6:,.1f} MB"


def _require_finite(losses: dict[str, Tensor], where: str, fix: str) -> None:
    for name, loss in losses.items():
        if not loss.isfinite():
            raise UserError(f"{name} is {loss.item()} {where}. {fix}")


def _agree(first: Any, second: Any) -> bool:
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    map_tensors(ours.append, first)
    map_tensors(theirs.append, second)
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(
        (one.double() - two.double()).abs().max() <= _TOLERANCE * one.double().abs().max()
        for one, two in zip(ours, theirs, strict=True)
        if one.numel()
    )
