"""Runs the checks in order, and logs how each went."""

import textwrap
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from framework.config.node import Config
from framework.distributed.device import set_current_device
from framework.errors import UserError
from framework.runtime.log import logger
from framework.runtime.seeding import reseed
from framework.solver.cudnn import configure_kernels
from framework.structures import find_leaves
from framework.workbench.check_model import contract
from framework.workbench.check_model.overfit import check_overfitting
from framework.workbench.check_model.subject import Subject

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


@dataclass(frozen=True)
class _Check:
    """Describes one check.

    Attributes:
        run: returns what it saw, or raises a UserError that says what to fix.
        advice: shown if the model itself raises.
        needs: the checks that have to have passed.
        task_method: the check is left out for a task that lacks this method.
    """

    name: str
    run: Callable[[Subject], str]
    advice: str
    needs: tuple[str, ...] = ()
    task_method: str = ""


def _measure_size(subject: Subject) -> str:
    weights, tensors = list(subject.model.parameters()), find_leaves(torch.Tensor, subject.one_image.images)
    with FlopCounterMode(display=False) as counter:
        subject.predict(subject.one_image)
    height, width = tensors[0].shape[-2:]
    total, trained = (sum(weight.numel() for weight in each) for each in (weights, filter(_is_trained, weights)))
    flops = counter.get_total_flops() / 1e9
    return f"{total:,} parameters, {trained:,} trained; {flops:,.3g} GFLOPs to predict an image of {width}×{height}"


def _is_trained(weight: torch.Tensor) -> bool:
    return weight.requires_grad


_BOTH = ("Losses", "Predictions")
_CHECKS = (
    _Check("Losses", contract.check_losses, "In training, forward(images, targets) returns a dict of losses."),
    _Check("Predictions", contract.check_predictions, "In evaluation, forward(images) is given no targets."),
    _Check("Size", _measure_size, "It has to take one image, at the size of evaluation.", ("Predictions",)),
    _Check("Gradients", contract.check_gradients, "Change no tensor in place that backward needs.", ("Losses",)),
    _Check(
        "No objects",
        contract.check_no_objects,
        "An image's `boxes` may have the shape (0, 4).",
        ("Losses",),
        "empty_targets",
    ),
    _Check("Overfitting", check_overfitting, "Keep no tensor with a graph from one step to the next.", _BOTH),
    _Check("Saving", contract.check_saving, "A state dict holds tensors, numbers and text.", ("Predictions",)),
)


def check_model(cfg: Config) -> list[str]:
    """Logs a line for each check, and returns the names of those that failed. `cfg` is resolved."""
    passed: set[str] = set()
    failed: list[str] = []
    # TF32's rounding depends on the kernel, and so on the batch's size, by more than the checks allow a model.
    exact = cfg.thawed()
    exact.TF32 = False
    with configure_kernels(exact, set_current_device(cfg)):
        subject = Subject(cfg)
        for check in _CHECKS:
            if check.task_method and not subject.task.implements(check.task_method):
                continue
            reseed(cfg.SEED, "check", check.name, device=subject.device)
            if lacking := [name for name in check.needs if name not in passed]:
                verdict, text = "skip", f"It needs {' and '.join(lacking)} to pass."
            else:
                verdict, text = _run_check(check, subject)
            if verdict == "ok":
                passed.add(check.name)
            elif verdict == "FAIL":
                failed.append(check.name)
            head = f"{verdict:<5}{check.name:<13}"
            logger.info(head + textwrap.indent(text, " " * len(head)).lstrip())
    return failed


def _run_check(check: _Check, subject: Subject) -> tuple[str, str]:
    try:
        return "ok", check.run(subject)
    except UserError as error:
        return "FAIL", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, _LIBRARIES))]
        lines = [*traceback.format_list(own or frames[-1:]), *traceback.format_exception_only(error)]
        return "FAIL", f"{check.advice} It raised:\n{''.join(lines).rstrip()}"
