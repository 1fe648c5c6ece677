"""Checks what a model takes and returns. Each check returns what it saw, or raises a UserError with the fix."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.annotations.trained_split import Split
from framework.distributed.strategy import find_used_parameters
from framework.errors import UserError, some_of
from framework.modeling.build import build_trained_model
from framework.structures import Batch, find_leaves
from framework.weights.weight_file import read_weights, write_weights
from framework.workbench.check_model.subject import Subject

_TOLERANCE = 1e-3  # of the largest value, since kernels depend on the batch's size


def check_losses(subject: Subject) -> str:
    losses = subject.compute_losses(subject.augmented_batch, autocast=True)
    _require_finite(losses, "on the first batch", "Look for a division by zero, or the log or root of a value at 0.")
    if cut := [name for name, loss in losses.items() if not loss.requires_grad]:
        raise UserError(
            f"No gradient flows from {some_of(cut)}. Compute each loss from the model's outputs with no .item(), "
            ".detach(), argmax or torch.tensor(...) on the way. To log a figure, use a hook's add_scalar."
        )
    return ", ".join(f"{name} {loss.item():.3g}" for name, loss in losses.items())


def check_predictions(subject: Subject) -> str:
    batch = subject.test_batch
    first, _ = subject.predict(batch)
    seen = subject.task.check_predictions(first, batch.size)
    subject.predict(batch, autocast=True)
    if not _agree(first, subject.predict(batch)[0]):
        raise UserError(
            "The same images gave other predictions the second time. Use nn.Dropout, or pass training=self.training "
            "to functional.dropout, and draw no random numbers in evaluation."
        )
    can_compare = isinstance(first, Tensor) and first.ndim > 0 and not subject.has_own_samples
    if can_compare and not _agree(first[-1:], subject.predict(subject.one_image)[0]):
        raise UserError(
            "An image's outputs depend on the others in its batch, or a batch of one changes their shape. Look for a "
            "mean, softmax, view or attention over dimension 0, or a squeeze() with no dimension."
        )
    return seen


def check_gradients(subject: Subject) -> str:
    unused = _find_unused_parameters(subject, subject.compute_losses(subject.batch))
    if unused and not subject.cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS:
        raise UserError(
            f"These parameters get no gradient: {some_of(unused)}. Use their layers in forward, remove them, or freeze "
            "them by requires_grad_(False). If they serve only some steps, set DISTRIBUTED.FIND_UNUSED_PARAMETERS true."
        )
    count = sum(weight.requires_grad for weight in subject.model.parameters())
    return f"{count - len(unused)} of {count} trained tensors get one"


def _find_unused_parameters(subject: Subject, losses: dict[str, Tensor]) -> list[str]:
    model, total = subject.model, torch.stack([loss.sum() for loss in losses.values()]).sum()
    if not total.requires_grad:
        return [name for name, weight in model.named_parameters() if weight.requires_grad]
    known = {*model.parameters(), *subject.step_parameters()}
    if outside := [tuple(each.shape) for each in find_used_parameters(total) - known if _is_weight(each)]:
        raise UserError(
            f"The loss depends on {len(outside)} weights that are not the model's parameters, so they would be neither "
            f"trained nor saved: of the shapes {some_of(sorted(outside))}. Make layers in __init__, and keep them in "
            "an nn.ModuleList or nn.ModuleDict, not in a list or dict."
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
    """Tells parameters from other leaves, such as images whose gradient a step asks for."""
    return isinstance(leaf, torch.nn.Parameter)


def check_no_objects(subject: Subject) -> str:
    images, targets = subject.batch
    names = subject.compute_losses(subject.batch).keys()
    for case, count in (("one image has", 1), ("all images have", subject.batch.size)):
        losses = subject.compute_losses(Batch(images, subject.task.empty_targets(targets, count), subject.batch.size))
        where = f"when {case} no objects"
        _require_finite(losses, where, "Take no mean over nothing: divide a sum by max(count, 1).")
        if losses.keys() != names:
            raise UserError(
                f"The losses are {some_of(losses)} {where}, but otherwise {some_of(names)}. Return the same names "
                "always, such as `outputs.sum() * 0` for one with nothing to learn."
            )
        unused = _find_unused_parameters(subject, losses)
    unused = sorted({*unused} - {*_find_unused_parameters(subject, subject.compute_losses(subject.batch))})
    if unused and not subject.cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS:
        raise UserError(
            f"With no objects, {some_of(unused)} get no gradient, which would end a run on several processes. "
            "Give `outputs.sum() * 0` as their loss, and not a constant."
        )
    return "the same losses, all finite"


def check_saving(subject: Subject) -> str:
    """Loads the weights into a model that was built from another seed, so that nothing agrees by chance."""
    other = subject.cfg.thawed()
    other.SEED += 1
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.pth")
        write_weights(file, subject.model, subject.cfg.to_dict(), subject.vocabulary, 0, Split())
        size, loaded = file.stat().st_size, build_trained_model(other, subject.vocabulary, read_weights(str(file)))
    if not _agree(subject.predict(subject.test_batch)[0], subject.predict(subject.test_batch, loaded)[0]):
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
    ours, theirs = find_leaves(Tensor, first), find_leaves(Tensor, second)
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(
        (one.double() - two.double()).abs().max() <= _TOLERANCE * one.double().abs().max()
        for one, two in zip(ours, theirs, strict=True)
        if one.numel()
    )
