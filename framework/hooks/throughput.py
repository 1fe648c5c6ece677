"""The hook that measures images a second."""

import time
from dataclasses import dataclass
from typing import Annotated

from framework import HOOKS, Hook, Runner, Supplied, comm

_MOST_WAITED, _JUDGED_AFTER_SECONDS = 0.2, 10


@dataclass
class _Span:
    """One process's work over some steps."""

    images: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def over_all_processes(self) -> tuple[float, float]:
        """Returns all processes' images over the slowest one's time, and the largest share spent waiting for data."""
        spans = comm.all_gather_object(self)
        seconds = max(span.seconds for span in spans)
        return sum(span.images for span in spans) / seconds, max(span.waited for span in spans) / seconds


@HOOKS.register("throughput", affects_training=False)
class Throughput(Hook):
    """Reports images a second and the share of time spent waiting for data, leaving out evaluation and saving."""

    priority = "VERY_LOW"

    def __init__(self, log_interval: Annotated[int, Supplied("LOG_INTERVAL")]) -> None:
        self._interval = log_interval
        self._window, self._epoch = _Span(), _Span()
        self._running_since: float | None = None
        self._since_warm_up: _Span | None = None  # leaves out the first line, when the workers start
        self._has_warned = False

    def after_train_iter(self, runner: Runner) -> None:
        if self._running_since is None:
            self._running_since = runner.step_started
        for span in (self._window, self._epoch):
            span.images += runner.batch.size
            span.waited += runner.data_seconds
        if runner.is_due(self._interval):
            self._report_window(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        self._report_window(runner)
        rate, waited = self._epoch.over_all_processes()
        self._epoch = _Span()
        if runner.rank == 0:
            epoch = f"Epoch {runner.epoch + 1}"
            runner.logger.info(f"[THROUGHPUT] {epoch}: {rate:.1f} img/s (global, {runner.world_size} proc)")
            runner.logger.info(f"{epoch} waited for data {waited:.1%} of its time.")

    def before_eval(self, runner: Runner) -> None:
        self._report_window(runner)

    def before_save(self, runner: Runner) -> None:
        self._pause(runner)

    def _pause(self, runner: Runner) -> None:
        if self._running_since is not None:
            runner.synchronize()
            for span in (self._window, self._epoch):
                span.seconds += time.perf_counter() - self._running_since
            self._running_since = None

    def _report_window(self, runner: Runner) -> None:
        self._pause(runner)
        if self._window.seconds:
            rate, waited = self._window.over_all_processes()
            self._warn_if_starved(runner, self._window.seconds, waited)
            self._window = _Span()
            runner.add_scalar("images_per_second", rate)
            runner.add_scalar("data_wait_share", waited)

    def _warn_if_starved(self, runner: Runner, seconds: float, share: float) -> None:
        if (span := self._since_warm_up) is None:
            self._since_warm_up = _Span()
            return
        span.seconds, span.waited = span.seconds + seconds, span.waited + share * seconds
        if not self._has_warned and span.seconds >= _JUDGED_AFTER_SECONDS and span.waited > _MOST_WAITED * span.seconds:
            self._has_warned = True
            runner.logger.warning(
                f"This run waits for data {span.waited / span.seconds:.0%} of its time. DATALOADER.CACHE true or more "
                "DATALOADER.NUM_WORKERS may help, and `visionrig profile` with the same config tells which."
            )
