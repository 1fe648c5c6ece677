"""The hook that shows a run's progress on the console and in log.txt."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from framework import HOOKS, Hook, Runner


@HOOKS.register("logger", affects_training=False)
class Console(Hook):
    """Logs the losses, the learning rate and the time left for each line of metrics. A terminal gets a progress bar."""

    priority = "LOWEST"

    def __init__(self, output_dir: Path) -> None:
        self._folder = output_dir
        self._bar: Any = None

    def before_restore(self, runner: Runner) -> None:
        runner.open_log()

    def before_run(self, runner: Runner) -> None:
        if runner.was_finished:  # its files stay as they are
            return
        runner.open_log(self._folder)
        self._started, self._first_step = time.perf_counter(), runner.steps_done
        if runner.rank == 0 and sys.stdout.isatty() and logging.getLogger("visionrig").isEnabledFor(logging.INFO):
            steps: dict[str, Any] = {"total": runner.max_iters, "initial": runner.steps_done, "unit": "step"}
            self._bar = tqdm(desc="Training", file=sys.stdout, leave=False, **steps)

    def after_train_iter(self, runner: Runner) -> None:
        if self._bar is not None:
            self._bar.update()

    def after_log(self, runner: Runner) -> None:
        metrics = runner.metrics
        if runner.rank != 0 or metrics["iter"] != runner.steps_done:  # a line of an earlier step has only scalars
            return
        losses = dict.fromkeys(name for step in runner.read_losses() for name in step.values if name in metrics)
        shown = ("total_loss", *(losses if len(losses) > 1 else ()), "lr")
        figures = "  ".join(f"{name} {metrics[name]:.4g}" for name in shown)
        if "images_per_second" in metrics and not runner.is_due(0):  # an epoch's end has had its own line
            figures += f"  {metrics['images_per_second']:.1f} img/s"
        epoch = f"Epoch {runner.epoch + 1}/{-(-runner.max_iters // runner.iters_per_epoch)}"
        step_seconds = (time.perf_counter() - self._started) / max(runner.steps_done - self._first_step, 1)
        left = tqdm.format_interval(step_seconds * (runner.max_iters - runner.steps_done))
        if self._bar is not None:
            self._bar.set_description(epoch, refresh=False)
            self._bar.set_postfix_str(figures, refresh=False)
        line = f"{epoch}  step {runner.steps_done}/{runner.max_iters}  {figures}  {left} left"
        runner.logger.info(line, extra={"shown_by_bar": True})  # so on a terminal it goes to log.txt alone

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
