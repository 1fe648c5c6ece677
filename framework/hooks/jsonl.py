"""The hook that writes metrics.jsonl."""

import json
import math
import mmap
import os
from pathlib import Path
from typing import BinaryIO

from framework import HOOKS, Hook, Runner


@HOOKS.register("jsonl", affects_training=False)
class JsonlWriter(Hook):
    """Appends each line of metrics to metrics.jsonl. On resume, it first drops the lines of the steps to be redone."""

    priority = "LOWEST"

    def __init__(self, output_dir: Path) -> None:
        self._folder = output_dir
        self._file: BinaryIO | None = None

    def before_run(self, runner: Runner) -> None:
        if runner.rank != 0 or runner.was_finished:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder / "metrics.jsonl").open("a+b")
        if self._file.seek(0, os.SEEK_END):
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                length = _length_until(text, runner.logged_until)
            self._file.truncate(length)

    def after_log(self, runner: Runner) -> None:
        if self._file:
            # JSON has no NaN or infinity.
            line = {name: value if math.isfinite(value) else None for name, value in runner.metrics.items()}
            self._file.write(f"{json.dumps(line)}\n".encode())
            self._file.flush()

    def before_save(self, runner: Runner) -> None:
        """Syncs the file, so that a loss of power cannot keep a checkpoint and lose the lines before it."""
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()


def _length_until(text: mmap.mmap, step: int) -> int:
    """Returns the length of the lines up to `step`. It searches from the end, so that a long run resumes quickly."""
    end = text.rfind(b"\n", 0) + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        try:
            if json.loads(text[start:end])["iter"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass  # a machine that loses power can leave anything there
        end = start
    return end
