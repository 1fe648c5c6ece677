"""What a transform may know of its sample's place in the run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.errors import UserError
from framework.registry.signature import is_open
from framework.tasks.collate import Sample


def _refuse_to_draw() -> Sample:
    raise UserError("a transform called `context.draw()` outside training. Move it to INPUT.TRAIN_TRANSFORMS.")


@dataclass(frozen=True)
class TransformContext:
    """Is passed, at each call, to a transform that has a parameter `context`. The defaults are those of evaluation.

    Attributes:
        step: `runner.iter` when the sample is trained on, so from 0.
        max_iters: the run's length in steps.
        training: the sample is a training sample.
        dataset: the registered dataset that gave the sample, or None in `predict`.
        draw: returns another training sample of the same stream, after the transforms that come before this one.
    """

    step: int = 1
    max_iters: int = 1
    training: bool = False
    dataset: Any = None
    draw: Callable[[], Sample] = _refuse_to_draw


# A variable and no argument, so that it reaches a transform through a task's `apply_transform` and through any wrapper.
_current = ContextVar("context", default=TransformContext())  # noqa: B039
current_context = _current.get


@contextmanager
def use_context(context: TransformContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def takes_context(transform: Callable[..., Any]) -> bool:
    """Tells whether a built transform's call has a parameter `context` that is left for the framework to fill."""
    with suppress(TypeError, ValueError):  # no signature
        parameters = inspect.signature(transform.forward if isinstance(transform, nn.Module) else transform).parameters
        return is_open(parameters.get("context"))
    return False
