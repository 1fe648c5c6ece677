"""The process that talks to a tracker. It gets lines of metrics through its input, and reports through its output."""

import itertools
import json
import logging
import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, TextIO

from filelock import FileLock

from framework.config.plugins import import_plugins
from framework.tracking.tracker import TrackedRun, Tracker

Line = dict[str, float]

_BATCH = 200  # lines
_PERIOD_SECONDS = 1.0  # lines gather for this long
_LONGEST_PAUSE_SECONDS = 30.0  # between two tries
_ORPHAN_SECONDS = 10.0  # that it goes on for, once the run has been killed


def main() -> None:
    """Exits with 0 if the tracker has everything."""
    reports, source = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "r+b") as nowhere:  # for what a tracker's library prints, or asks
        for descriptor in (0, 1):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        plugins, job = pickle.load(source)
        try:
            tracker, run, logged_until = pickle.loads(job)
        except Exception:  # its module may need the other plugins. Not sooner, since most of those import torch
            import_plugins(plugins)
            tracker, run, logged_until = pickle.loads(job)
    except Exception as error:
        _report(reports, logging.WARNING, f"cannot be started: {error!r}. Its hook's class has to be in a plugin.")
        sys.exit(1)
    sender = _Sender(tracker, run, logged_until, reports)
    threading.Thread(target=sender.receive, args=(source,), daemon=True).start()
    with ExitStack() as stack:
        # The sender of a run that was killed may still be at work.
        with suppress(OSError):
            stack.enter_context(
                FileLock(run.folder / f".tracker_{type(tracker).__name__}.lock", fallback_to_soft=False)
            )
        is_complete = sender.send_all()
    os._exit(0 if is_complete else 1)  # a library's exit handlers might wait for its server


class _Sender:
    def __init__(self, tracker: Tracker, run: TrackedRun, logged_until: int, reports: TextIO) -> None:
        self._tracker, self._run, self._logged_until, self._reports = tracker, run, logged_until, reports
        self._waiting: deque[Line] = deque()
        self._ending: list[Any] = ["interrupted", {}]  # the status and the results
        self._has_ended = threading.Event()
        self._is_down, self._url = False, ""
        self._first_time_until: int | None = None  # the last step that the tracker had when this start reached it

    def receive(self, source: BinaryIO) -> None:
        """Queues the run's lines until its end. The input closes before that only if the run was killed."""
        try:
            while isinstance(message := pickle.load(source), dict):
                self._waiting.append(message)
            *self._ending, patience = message
        except (EOFError, pickle.UnpicklingError):
            patience = _ORPHAN_SECONDS
        self._has_ended.set()
        time.sleep(patience)  # the run may be killed while it waits, and so cannot be relied on to end this process
        os._exit(1)

    def send_all(self) -> bool:
        """Tries again and again while the run lasts, and once more when it has ended. Tells whether that worked."""
        pause = 1.0
        while True:
            is_last_try = self._has_ended.is_set()
            try:
                self._connect_and_send()
                return True
            except Exception as error:
                if not self._is_down:
                    self._is_down, pause = True, 1.0
                    cause = " ".join(f"{type(error).__name__}: {error}".split())
                    _report(self._reports, logging.WARNING, f"failed, which does not hold up the run. {cause}")
                if is_last_try:
                    return False
                self._has_ended.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _connect_and_send(self) -> None:
        last_step = self._tracker.connect(self._run)
        if self._first_time_until is None:
            self._first_time_until = last_step
            self._tell_of_redone_steps(last_step)
        if self._tracker.url != self._url:
            self._url = self._tracker.url
            _report(self._reports, logging.INFO, f"has this run at {self._url}")
        earlier = self._lines_of_earlier_starts(last_step)
        while lines := list(itertools.islice(earlier, _BATCH)):
            self._tracker.send(lines)
        while True:
            has_ended = self._has_ended.is_set()
            while self._waiting:
                lines = [self._waiting[place] for place in range(min(len(self._waiting), _BATCH))]
                if redone := [line for line in lines if line["iter"] <= self._first_time_until]:
                    self._tracker.resend(redone)
                if new := [line for line in lines if line["iter"] > last_step]:
                    self._tracker.send(new)
                for _ in lines:
                    self._waiting.popleft()
            if has_ended:
                self._tracker.finish(*self._ending)
            if self._is_down:
                self._is_down = False
                _report(self._reports, logging.INFO, "works again, and has caught up.")
            if has_ended:
                return
            self._has_ended.wait(_PERIOD_SECONDS)

    def _tell_of_redone_steps(self, last_step: int) -> None:
        if last_step <= self._logged_until:
            return
        text = f"has steps {self._logged_until + 1} to {last_step} from an earlier start, and the run redoes them."
        if self._tracker.keeps_first_values:
            _report(self._reports, logging.WARNING, f"{text} It keeps their first values. metrics.jsonl has the new.")
        else:
            _report(self._reports, logging.INFO, f"{text} It gets each value that comes out differently.")

    def _lines_of_earlier_starts(self, after: int) -> Iterator[Line]:
        """Yields the lines of metrics.jsonl that are later than the step `after`, and that this start will not log."""
        path = self._run.folder / "metrics.jsonl"
        if after >= self._logged_until or not path.exists():
            return
        with path.open("rb") as file:
            for text in file:
                try:
                    line = {name: math.nan if value is None else value for name, value in json.loads(text).items()}
                    is_missing = after < line["iter"] <= self._logged_until
                except (ValueError, KeyError, TypeError, AttributeError):
                    continue  # a machine that loses power can leave anything there
                if is_missing:
                    yield line


def _report(reports: TextIO, level: int, text: str) -> None:
    with suppress(OSError):  # the run may have been killed
        print(json.dumps([level, text]), file=reports, flush=True)
