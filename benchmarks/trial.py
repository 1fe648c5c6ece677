"""Measuring one training process from outside, so that every contender is timed by the same clock."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

_START = re.compile(r"([\d,]+) images of \d+ classes")


@dataclass(frozen=True)
class Trial:
    images_per_second: float
    peak_mib: float


def measure(arguments: Sequence[object], epochs: int) -> Trial:
    """Runs Python with `arguments`, and times it from its line `N images of ...` to its line `Epoch <epochs>: ...`.

    Memory is the process's peak resident size, plus the most that its workers held privately at one time.
    """
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    samples, done = [0], threading.Event()
    threading.Thread(target=_sample_workers, args=(psutil.Process(process.pid), samples, done), daemon=True).start()

    images, started, ended = 0, 0.0, 0.0
    for line in process.stdout:
        if start := _START.match(line):
            images, started = int(start[1].replace(",", "")), time.perf_counter()
        elif f"Epoch {epochs}: " in line:
            ended = time.perf_counter()
    done.set()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode or not (started and ended):
        raise RuntimeError(f"{arguments} exited with status {process.returncode}, or did not print both lines.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) + max(samples)
    return Trial(round(images * epochs / (ended - started), 2), round(peak_bytes / 2**20))


def _sample_workers(process: psutil.Process, samples: list[int], done: threading.Event) -> None:
    while not done.wait(1):
        with suppress(psutil.Error):
            samples.append(sum(worker.memory_full_info().uss for worker in process.children(recursive=True)))
