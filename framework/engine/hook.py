"""The `Hook` base class, which declares every event of the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from framework.errors import UserError, suggest
from framework.runtime.log import logger

if TYPE_CHECKING:
    from framework.engine.runner import Runner

PRIORITIES = {"HIGHEST": 0, "VERY_HIGH": 10, "HIGH": 30, "NORMAL": 50, "LOW": 70, "VERY_LOW": 90, "LOWEST": 100}


class Hook:
    """Code that runs around the training steps. Override the events that you need. Every process calls each.

        before_restore                  # after it, the checkpoint hook restores the run
        before_run
        for each step:
            before_train_epoch          # on an epoch's first step
            before_train_iter
            forward and backward
            after_backward
            clip the gradients and update the weights
            after_train_iter
            after_train_epoch           # on an epoch's last step
            before_iter_end             # the evaluation hook evaluates: before_pause, before_eval, after_eval
            after_log                   # for each line of metrics that is due
            after_iter_end              # the checkpoint hook saves: before_save
        after_run
        before_exit                     # the checkpoint hook writes model_final.pth: before_save
        close

    A hook with `state_dict` and `load_state_dict` is saved with the run, and restored ahead of `before_run`.

    Attributes:
        priority: the hook's place within each event, unless the config gives a PRIORITY. Lower runs first.
    """

    priority: int | str = "NORMAL"

    def before_restore(self, runner: Runner) -> None:
        """Called first at every start, before the model and the hooks get their saved state."""

    def before_run(self, runner: Runner) -> None:
        """Called at every start, after any checkpoint is restored."""

    def before_train_epoch(self, runner: Runner) -> None:
        """Called before an epoch's first step, so not when a run resumes inside an epoch."""

    def before_train_iter(self, runner: Runner) -> None:
        """Called when `runner.batch` is on the device. The hook may replace it."""

    def after_backward(self, runner: Runner) -> None:
        """Called when the gradients are averaged over the processes and unscaled, and not yet clipped."""

    def after_train_iter(self, runner: Runner) -> None:
        """Called when the weights are updated. `runner.losses` is this process's, still on the device."""

    def after_train_epoch(self, runner: Runner) -> None:
        """Called after an epoch's last step, or the run's."""

    def before_iter_end(self, runner: Runner) -> None:
        """Called on every step, after all the events above. A run may resume here, with no batch or losses."""

    def before_pause(self, runner: Runner) -> None:
        """Called when training pauses for an evaluation, while the model is still as training left it."""

    def before_eval(self, runner: Runner) -> None:
        """Called before the model is evaluated. It has any `runner.eval_weights` by now."""

    def after_eval(self, runner: Runner) -> None:
        """Called when `runner.results` has the new results."""

    def after_log(self, runner: Runner) -> None:
        """Called for each line of metrics.jsonl. `runner.metrics` is that line, the same on every process."""

    def after_iter_end(self, runner: Runner) -> None:
        """Called last in every step, once it is evaluated and logged."""

    def before_save(self, runner: Runner) -> None:
        """Called before a checkpoint or a weight file is made. An exception here prevents it."""

    def after_signal(self, runner: Runner) -> None:
        """Called when a signal is about to stop the run, between two steps or inside an evaluation."""

    def after_run(self, runner: Runner) -> None:
        """Called after a run that did not fail and had no signal. The model has any `runner.eval_weights`."""

    def before_exit(self, runner: Runner) -> None:
        """Called after every hook's `after_run`, when the weights are final."""

    def close(self) -> None:
        """Called last of all, whether or not the run failed."""


EVENTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


def priority_value(priority: int | str) -> int:
    if isinstance(priority, int):
        return priority
    if priority.upper() not in PRIORITIES:
        raise UserError(f"{priority!r} is neither a number nor a priority's name. {suggest(priority, PRIORITIES)}")
    return PRIORITIES[priority.upper()]


def warn_of_unknown_events(hook: object) -> None:
    """Warns of a method such as Detectron2's `after_step`, which would silently never be called."""
    for name in dir(hook):
        if name.startswith(("before_", "after_")) and name not in EVENTS and callable(getattr(hook, name)):
            logger.warning(
                f"{type(hook).__name__}.{name} is never called: there is no such event. {suggest(name, EVENTS)}"
            )


def find_listeners(hooks: Iterable[object], event: str) -> list[Callable[[Runner], None]]:
    """Returns the hooks' methods for `event`, without the empty ones that they inherit."""
    methods = [getattr(hook, event) for hook in hooks if hasattr(hook, event)]
    return [method for method in methods if getattr(method, "__func__", method) is not getattr(Hook, event)]
