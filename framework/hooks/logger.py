"""The hook that reports a run's progress."""

import math
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, SupportsFloat

from tqdm import tqdm

from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.hooks.metrics_file import MetricsFile
from framework.hooks.pending_losses import PendingLosses
from framework.hooks.tensorboard import EventFiles, EventMark
from framework.registry import HOOKS
from framework.runtime import log


@HOOKS.register("logger", _supplied=("log_interval",))
class Logger(Hook):
    """Writes progress to the console, log.txt, metrics.jsonl and TensorBoard.

    A line is written every `log_interval` steps, at an epoch's end and after an evaluation. Its losses are
    means over the steps since the last line. Of a scalar, the latest value is written, at the step that added it.
    """

    priority = "LOWEST"

    def __init__(self, output_dir: Path, log_interval: int) -> None:
        self._folder, self._interval = output_dir, log_interval
        self._pending = PendingLosses()
        self._losses: list[dict[str, float]] = []
        self._scalars: dict[str, tuple[int, SupportsFloat]] = {}
        self._written_until = 0
        self._has_results = self._is_writing = False
        self._events_until: EventMark | None = None
        self._cleanup = ExitStack()

    def at_restore(self, runner: Runner) -> None:
        self._cleanup.enter_context(log.to_console(runner.rank))

    def before_run(self, runner: Runner) -> None:
        self._is_writing = runner.is_mid_step or not runner.finished  # a finished run's files stay as they are
        if not self._is_writing:
            return
        self._cleanup.enter_context(log.to_file(self._folder, runner.rank))
        if runner.rank == 0:
            self._metrics = self._cleanup.enter_context(closing(MetricsFile(self._folder, self._written_until)))
            events = EventFiles(self._folder / "tensorboard", self._written_until + 1, self._events_until)
            self._events = self._cleanup.enter_context(closing(events))
        self._bar = self._cleanup.enter_context(log.progress_bar("Training", runner.max_iters, runner.steps_done))
        self._started = time.perf_counter(), runner.steps_done

    def after_train_iter(self, runner: Runner) -> None:
        self._pending.add(runner)
        runner.add_scalar("lr", runner.optimizer.param_groups[0]["lr"])
        if runner.scaler.is_enabled():
            runner.add_scalar("loss_scale", runner.scaler.scale_on_device())
        self._bar.update()

    def after_eval(self, runner: Runner) -> None:
        self._has_results = True

    def at_log(self, runner: Runner) -> None:
        self._take_scalars(runner)
        if self._written_until == runner.steps_done:  # a run that was shortened to this step, and evaluated there
            self._scalars, self._has_results = {}, False
        elif runner.is_due(self._interval) or runner.is_due(0) or self._has_results:
            self._write(runner)

    def before_save(self, runner: Runner) -> None:
        self._take_losses()
        self._take_scalars(runner)
        if runner.rank == 0 and self._is_writing:
            # A checkpoint must not outlast the lines before it.
            self._metrics.sync()
            self._events_until = self._events.sync()

    def close(self) -> None:
        self._cleanup.close()

    def state_dict(self) -> dict[str, Any]:
        scalars = {name: (step, float(value)) for name, (step, value) in self._scalars.items()}
        written = {"written_until": self._written_until, "events_until": self._events_until}
        return {"losses": self._losses, "scalars": scalars, **written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._scalars, self._written_until = state["losses"], state["scalars"], state["written_until"]
        self._events_until = state.get("events_until")

    def _take_losses(self) -> None:
        """One that overflowed in a skipped step would hide the others in the mean."""
        for step in self._pending.collect().values():
            if not step.was_skipped or math.isfinite(sum(step.values.values())):
                self._losses.append(step.values)

    def _take_scalars(self, runner: Runner) -> None:
        for name, value in runner.scalars.items():
            self._scalars[name] = runner.steps_done, value
        runner.scalars.clear()

    def _write(self, runner: Runner) -> None:
        self._take_losses()
        steps = self._losses
        names = dict.fromkeys(name for losses in steps for name in losses)
        means = {name: sum(losses.get(name, 0.0) for losses in steps) / len(steps) for name in names}
        lines = {runner.steps_done: {"total_loss": sum(means.values()) if means else math.nan, **means}}
        for name, (step, value) in self._scalars.items():
            lines.setdefault(step, {})[name] = float(value)
        self._losses, self._scalars, self._has_results = [], {}, False
        self._written_until = runner.steps_done
        if runner.rank == 0:
            for step, scalars in sorted(lines.items()):
                self._metrics.write(step, (step - 1) // runner.iters_per_epoch + 1, scalars)
                self._events.write(step, scalars)
            self._print(runner, lines[runner.steps_done], list(means) if len(means) > 1 else [])

    def _print(self, runner: Runner, scalars: dict[str, float], losses: list[str]) -> None:
        epoch = f"Epoch {runner.epoch + 1}/{-(-runner.max_iters // runner.iters_per_epoch)}"
        figures = "  ".join(f"{name} {scalars[name]:.4g}" for name in ("total_loss", *losses, "lr"))
        if "images_per_second" in scalars and not runner.is_due(0):  # an epoch's end has had its own line
            figures += f"  {scalars['images_per_second']:.1f} img/s"
        started, first_step = self._started
        step_seconds = (time.perf_counter() - started) / max(runner.steps_done - first_step, 1)
        left = tqdm.format_interval(step_seconds * (runner.max_iters - runner.steps_done))
        self._bar.set_description(epoch, refresh=False)
        self._bar.set_postfix_str(figures, refresh=False)
        line = f"{epoch}  step {runner.steps_done}/{runner.max_iters}  {figures}  {left} left"
        runner.logger.info(line, extra=log.SHOWN_BY_BAR)
