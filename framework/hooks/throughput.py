"""The hook that measures images a second, and where a run's time goes."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

from framework.config.derived import output_dir
from framework.distributed import comm
from framework.distributed.device import synchronize
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.registry import HOOKS

_TIMING, _TIMING_FORMAT = "timing.json", 1
_PHASES = ("start_up", "data", "steps", "evaluation", "saving")
_WRITE_SECONDS = 10  # about the most that a kill leaves uncounted of the steps
_MOST_WAITED, _JUDGED_AFTER_SECONDS = 0.2, 10
_FIRST = -1  # as a priority


@dataclass
class _Span:
    """One process's work over some steps."""

    images: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def over_all_processes(self) -> tuple[float, float]:
        """All their images over the slowest one's time, and the largest share of it that one waited for data."""
        spans = comm.all_gather_object(self)
        seconds = max(span.seconds for span in spans)
        return sum(span.images for span in spans) / seconds, max(span.waited for span in spans) / seconds


class _Stopwatch(Hook):
    """Charges each second of rank 0 to one phase, and keeps the sums over all of a run's starts in timing.json.

    A phase lasts from the event that opens it to the next such, so this has to hear of each before any other hook.
    The sums are no part of a checkpoint: steps that a kill undid took their time too.
    """

    def __init__(self, runner: Runner, started: float) -> None:
        # Not the Runner itself: it holds this hook, and the cycle would keep its model alive after the run.
        self._device, self._max_iters, self._file = runner.device, runner.max_iters, output_dir(runner.cfg) / _TIMING
        self._phase, self._since, self._is_finished = "start_up", started, False
        self._seconds, self._starts, self._steps = dict.fromkeys(_PHASES, 0.0), 1, 0
        if runner.steps_done:
            # Without the earlier sums, the count of steps tells a reader that these are of a part of the run.
            with suppress(OSError, ValueError, KeyError, TypeError):
                self._continue()

    def at_start(self, runner: Runner) -> None:
        self._enter("start_up", time.perf_counter())

    def after_train_iter(self, runner: Runner) -> None:
        if self._phase != "steps" or runner.step_started - self._since > _WRITE_SECONDS:
            self._enter("steps", runner.step_started)
        self._steps += 1
        self._seconds["data"] += runner.data_seconds
        self._seconds["steps"] -= runner.data_seconds

    def before_eval(self, runner: Runner) -> None:
        self._leave_for("evaluation")

    def before_save(self, runner: Runner) -> None:
        self._leave_for("saving")

    after_eval = before_eval  # the best weights may have been saved in between
    at_interrupt = before_save

    def at_finish(self, runner: Runner) -> None:
        self._is_finished = True
        self._leave_for("saving")

    def close(self) -> None:
        self._enter(self._phase, time.perf_counter())

    def _continue(self) -> None:
        saved = json.loads(self._file.read_bytes())
        if saved["format"] == _TIMING_FORMAT:
            seconds = {phase: float(saved["seconds"][phase]) for phase in _PHASES}
            self._seconds, self._starts, self._steps = seconds, int(saved["starts"]) + 1, int(saved["steps_timed"])

    def _leave_for(self, phase: str) -> None:
        if self._phase == "steps":
            synchronize(self._device)  # as the evaluation or the save is about to
        if phase != self._phase:
            self._enter(phase, time.perf_counter())

    def _enter(self, phase: str, now: float) -> None:
        now = max(now, self._since)  # a hook may save in mid-step
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
        record = {
            "format": _TIMING_FORMAT,
            "seconds": {name: round(max(value, 0), 4) for name, value in self._seconds.items()},
            "starts": self._starts,
            "steps_timed": self._steps,
            "max_iters": self._max_iters,
            "finished": self._is_finished,
        }
        # Not synced, since that would wait for the checkpoint that is being written. Nor is it worth a run's failure.
        partial = self._file.with_name(f".{_TIMING}.partial")
        with suppress(OSError):
            partial.write_text(json.dumps(record) + "\n", encoding="utf-8")
            partial.replace(self._file)


@HOOKS.register("throughput", _supplied=("log_interval", "started"))
class Throughput(Hook):
    """Reports images a second and the share of time spent waiting for data, leaving out evaluation and saving.

    It also writes timing.json, where start-up counts from `started`, by `time.perf_counter`, or else from now.
    """

    priority = "VERY_LOW"

    def __init__(self, log_interval: int, started: float | None = None) -> None:
        self._started = time.perf_counter() if started is None else started
        self._stopwatch: _Stopwatch | None = None
        self._interval = log_interval
        self._window, self._epoch = _Span(), _Span()
        self._running_since: float | None = None
        self._settled: _Span | None = None  # since the first line, which holds the workers' start
        self._has_warned = False

    def before_run(self, runner: Runner) -> None:
        if runner.rank == 0 and self._stopwatch is None and (runner.is_mid_step or not runner.finished):
            self._stopwatch = _Stopwatch(runner, self._started)
            runner.register_hook(self._stopwatch, _FIRST)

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

    def close(self) -> None:
        if self._stopwatch:
            self._stopwatch.close()

    def _pause(self, runner: Runner) -> None:
        if self._running_since is not None:
            synchronize(runner.device)
            for span in (self._window, self._epoch):
                span.seconds += time.perf_counter() - self._running_since
            self._running_since = None

    def _report_window(self, runner: Runner) -> None:
        self._pause(runner)
        if self._window.seconds:
            rate, waited = self._window.over_all_processes()
            self._judge_waiting(runner, self._window.seconds, waited)
            self._window = _Span()
            runner.add_scalar("images_per_second", rate)
            runner.add_scalar("data_wait_share", waited)

    def _judge_waiting(self, runner: Runner, seconds: float, share: float) -> None:
        if (span := self._settled) is None:
            self._settled = _Span()
            return
        span.seconds, span.waited = span.seconds + seconds, span.waited + share * seconds
        if not self._has_warned and span.seconds >= _JUDGED_AFTER_SECONDS and span.waited > _MOST_WAITED * span.seconds:
            self._has_warned = True
            runner.logger.warning(
                f"This run waits for data {span.waited / span.seconds:.0%} of its time. DATALOADER.CACHE true or more "
                "DATALOADER.NUM_WORKERS may help, and `visionrig profile` with the same config tells which."
            )
