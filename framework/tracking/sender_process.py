"""The run's handle on the process that talks to a tracker. No method waits for that process, but for `end`."""

import json
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.credentials.masking import without_credentials
from framework.runtime.log import logger

# multiprocessing would run the user's script again, which need not have a `__main__` guard.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from framework.tracking.sender import main; main()"


class SenderProcess:
    """Starts sender.py, feeds it through a thread, and logs what it reports.

    Args:
        plugins: what it has to import, to find the hook's class.
        job: the pickled hook, its `TrackedRun`, and the step up to which the lines are in metrics.jsonl.
    """

    def __init__(self, title: str, folder: Path, plugins: list[str], job: bytes) -> None:
        self._title, self._folder = title, folder
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # In a session of its own, so that it outlives the Ctrl-C or the signal that it has to report.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
            bufsize=0,  # a forked data worker would flush its copy of a buffer
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._messages.put((plugins, job))
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._feed, self._log_reports)]
        for thread in self._threads:
            thread.start()

    def put(self, line: Mapping[str, float]) -> None:
        self._messages.put(line)

    def end(self, status: str, results: Mapping[str, float], timeout: float) -> bool:
        """Waits up to `timeout` seconds for the rest to be sent, ends the process, and tells whether all was sent."""
        self._messages.put((status, results, timeout))
        self._messages.put(None)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        finally:
            self._process.kill()
        if code := self._process.wait():
            logger.warning(
                f"{self._title} does not have all of this run. To send the rest, which is in metrics.jsonl, run: "
                f"visionrig train --config {self._folder / 'config.yaml'}"
            )
        for thread in self._threads:
            thread.join(1)
        return not code

    def _feed(self) -> None:
        with suppress(OSError), self._process.stdin as pipe:
            for message in iter(self._messages.get, None):
                rest = memoryview(pickle.dumps(message))
                while rest:
                    rest = rest[pipe.write(rest) :]

    def _log_reports(self) -> None:
        with self._process.stdout as pipe:
            for line in pipe:
                with suppress(ValueError, TypeError):  # not a report, but something that Python printed as it started
                    level, text = json.loads(line)
                    logger.log(level, without_credentials(f"{self._title} {text}"))
