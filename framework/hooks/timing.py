"""The hook that records where a run's time goes."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from framework import HOOKS, Hook, Runner, Supplied

_TIMING, _TIMING_FORMAT = "timing.json", 1
_PHASES = ("start_up", "data", "steps", "evaluation", "saving")
_WRITE_SECONDS = 10  # between two writes during training, so about the most that a kill leaves uncounted


@HOOKS.register("timing", affects_training=False)
class Timing(Hook):
    """Charges each second of rank 0 to one phase, and keeps the sums over all of a run's starts in timing.json.

    The sums are no part of a checkpoint, since steps that a kill undid took their time too.
    """

    priority = -1  # an event opens a phase, which includes what the other hooks do in that event

    def __init__(self, output_dir: Path, start_time: Annotated[float, Supplied()]) -> None:
        self._file = output_dir / _TIMING
        self._phase, self._since = "start_up", start_time
        self._seconds, self._starts, self._steps = dict.fromkeys(_PHASES, 0.0), 1, 0
        self._is_active = self._is_finished = False

    def before_run(self, runner: Runner) -> None:
        self._is_active, self._max_iters = runner.rank == 0 and not runner.was_finished, runner.max_iters
        if self._is_active and runner.steps_done:
            # Without the earlier sums, the count of steps tells a reader that these are of a part of the run.
            with suppress(OSError, ValueError, KeyError, TypeError):
                self._load_earlier_sums()
        self._enter("start_up", time.perf_counter())

    def after_train_iter(self, runner: Runner) -> None:
        if self._phase != "steps" or runner.step_started - self._since > _WRITE_SECONDS:
            self._enter("steps", runner.step_started)
        self._steps += 1
        self._seconds["data"] += runner.data_seconds
        self._seconds["steps"] -= runner.data_seconds

    def before_eval(self, runner: Runner) -> None:
        self._switch_to(runner, "evaluation")

    def before_save(self, runner: Runner) -> None:
        self._switch_to(runner, "saving")

    after_eval = before_eval  # the best weights may have been saved in between
    after_signal = before_save

    def before_exit(self, runner: Runner) -> None:
        self._is_finished = True
        self._switch_to(runner, "saving")

    def close(self) -> None:
        self._enter(self._phase, time.perf_counter())

    def _load_earlier_sums(self) -> None:
        saved = json.loads(self._file.read_bytes())
        if saved["format"] == _TIMING_FORMAT:
            seconds = {phase: float(saved["seconds"][phase]) for phase in _PHASES}
            self._seconds, self._starts, self._steps = seconds, int(saved["starts"]) + 1, int(saved["steps_timed"])

    def _switch_to(self, runner: Runner, phase: str) -> None:
        if self._phase == "steps":
            runner.synchronize()  # the evaluation or the save is about to wait for the device anyway
        if phase != self._phase:
            self._enter(phase, time.perf_counter())

    def _enter(self, phase: str, now: float) -> None:
        if not self._is_active:
            return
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
