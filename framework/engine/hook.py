"""Hooks: the code that runs around a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from framework.errors import UserError, suggest
from framework.runtime.log import logger

if TYPE_CHECKING:
    from framework.engine.runner import Runner

PRIORITIES = {"HIGHEST": 0, "VERY_HIGH": 10, "HIGH": 30, "NORMAL": 50, "LOW": 70, "VERY_LOW": 90, "LOWEST": 100}


def priority_value(priority: int | str) -> int:
    if isinstance(priority, int):
        return priority
    if priority.upper() not in PRIORITIES:
        raise UserError(f"{priority!r} is neither a number nor a priority's name. {suggest(priority, PRIORITIES)}")
    return PRIORITIES[priority.upper()]


def warn_of_unknown_events(hook: object) -> None:
    """A method such as Detectron2's `after_step` would otherwise just never be called."""
    for name in dir(hook):
        if name.startswith(("before_", "after_")) and name not in EVENTS and callable(getattr(hook, name)):
            logger.warning(
                f"{type(hook).__name__}.{name} is never called: there is no such event. {suggest(name, EVENTS)}"
            )


class Hook:
    """Override what you need. Every process calls every method.

    A hook with `state_dict` and `load_state_dict` is saved with the run, and restored before `before_run`.

    Attributes:
        priority: where a config puts the hook if it gives no PRIORITY. Lower runs first.
    """

    priority: int | str = "NORMAL"

    def before_run(self, runner: Runner) -> None:
        """At every start, a resumed one too."""

    def before_train_epoch(self, runner: Runner) -> None:
        """Before an epoch's first step, so not when a run resumes inside an epoch."""

    def before_train_iter(self, runner: Runner) -> None:
        """`runner.batch` is on the device, and may be replaced."""

    def after_backward(self, runner: Runner) -> None:
        """The gradients are averaged over the processes and unscaled, and not yet clipped."""

    def after_train_iter(self, runner: Runner) -> None:
        """The weights are updated. `runner.losses` is this process's, still on the device."""

    def after_train_epoch(self, runner: Runner) -> None:
        """After an epoch's last step, or the run's."""

    def before_eval(self, runner: Runner) -> None:
        """Before the model is evaluated."""

    def after_eval(self, runner: Runner) -> None:
        """`runner.results` has the new results."""

    def before_save(self, runner: Runner) -> None:
        """Before a checkpoint or a weight file is written. An exception here prevents it."""

    def after_run(self, runner: Runner) -> None:
        """After a run that did not fail."""

    def close(self) -> None:
        """Last of all, whether or not the run failed."""


EVENTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


def listeners(hooks: Iterable[object], event: str) -> list[Callable[[Runner], None]]:
    """The hooks' methods for `event`, without the empty ones that they inherit."""
    methods = [getattr(hook, event) for hook in hooks if hasattr(hook, event)]
    return [method for method in methods if getattr(method, "__func__", method) is not getattr(Hook, event, None)]
