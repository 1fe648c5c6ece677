"""The hook that saves a run and resumes it."""

import time
from typing import Annotated, Any

from framework import HOOKS, Checkpointer, Hook, Runner, Supplied


@HOOKS.register("checkpoint")
class Checkpoint(Hook):
    """Resumes from the newest good checkpoint, saves new ones, and writes config.yaml and model_final.pth."""

    priority = "VERY_HIGH"

    def __init__(
        self,
        checkpointer: Annotated[Checkpointer, Supplied()],
        period: Annotated[int, Supplied("SOLVER.CHECKPOINT_PERIOD")],
        minutes: Annotated[float, Supplied("CHECKPOINT.MINUTES")],
    ) -> None:
        self._checkpointer, self._period, self._seconds = checkpointer, period, 60 * minutes
        self._saved_step, self._saved_at = 0, 0.0
        self._before_evaluation: dict[str, Any] | None = None

    def before_restore(self, runner: Runner) -> None:
        runner.defer(lambda: self._checkpointer.restore(runner))  # so that any hook can make its state in this event

    def before_run(self, runner: Runner) -> None:
        self._saved_step, self._saved_at = runner.steps_done, time.monotonic()
        self._checkpointer.start(runner)

    def before_train_iter(self, runner: Runner) -> None:
        self._checkpointer.warn_if_lr_jumped(runner)

    def after_train_iter(self, runner: Runner) -> None:
        if self._seconds and time.monotonic() - self._saved_at >= self._seconds:
            runner.request_save()

    def before_pause(self, runner: Runner) -> None:
        """Keeps the state for a signal that comes during the evaluation, when the model may have other weights."""
        if self._saved_step != runner.steps_done:
            self._before_evaluation = self._checkpointer.snapshot(runner)
            if self._is_due(runner):
                self._save(runner)

    def after_iter_end(self, runner: Runner) -> None:
        self._before_evaluation = None
        if self._is_due(runner):
            self._save(runner)
        self._checkpointer.poll()

    def after_signal(self, runner: Runner) -> None:
        if self._saved_step != runner.steps_done:
            self._save(runner)
        self._checkpointer.flush()

    def before_exit(self, runner: Runner) -> None:
        self._checkpointer.finish(runner)

    def close(self) -> None:
        self._checkpointer.close()

    def _is_due(self, runner: Runner) -> bool:
        return runner.is_due(self._period) or runner.should_save

    def _save(self, runner: Runner) -> None:
        kept = self._before_evaluation
        snapshot = self._checkpointer.snapshot(runner) if kept is None else kept
        self._saved_step, self._saved_at = runner.steps_done, time.monotonic()
        self._checkpointer.write(runner, snapshot)
