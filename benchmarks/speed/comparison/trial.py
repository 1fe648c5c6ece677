"""Measuring contenders from outside and in turn, so that all are timed by the same clock on the same machine."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.runs import REPOSITORY

Figures = dict[str, Any]
ALL_CORES = slice(None)

_START = re.compile(r"([\d,]+) images of (\d+ classes|this job)")


def alternating(contenders: Mapping[str, Callable[[int], Figures]], rounds: int) -> dict[str, Figures]:
    """Each is called with the round's number. Each round starts with another, so that none always follows the same."""
    names = list(contenders)
    trials: dict[str, list[Figures]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            trials[name].append(contenders[name](number))
            print(f"  round {number + 1}, {name}: {trials[name][-1]}", flush=True)
    return {name: {key: summary([trial[key] for trial in each]) for key in each[0]} for name, each in trials.items()}


def at_once(*contenders: Callable[[int], Figures]) -> Callable[[int], Figures]:
    """As one contender, which keeps the slowest one's pace."""

    def trial(number: int) -> Figures:
        with ThreadPoolExecutor(len(contenders)) as pool:
            trials = list(pool.map(lambda contender: contender(number), contenders))
        rate = len(trials) * min(each["rate"] for each in trials)
        return {"rate": round(rate, 2), "peak_mib": sum(each["peak_mib"] for each in trials)}

    return trial


def summary(values: Sequence[Any]) -> Figures:
    if isinstance(values[0], list):
        return {"all": values}
    return {"median": statistics.median(values), "low": min(values), "high": max(values), "all": values}


def timed(arguments: Sequence[object], epochs: int, cores: slice = ALL_CORES, **variables: str) -> Figures:
    """From the line `N images of ...` that Python prints with `arguments`, to its line `Epoch <epochs>: ...`."""
    lines, peak = _run(arguments, cores, variables)
    started, images = next((when, match[1]) for when, line in lines if (match := _START.match(line)))
    ended = next(when for when, line in lines if f"Epoch {epochs}: " in line)
    return {"rate": round(int(images.replace(",", "")) * epochs / (ended - started), 2), "peak_mib": peak}


def rates_between_lines(
    arguments: Sequence[object], batch_size: int, steps: Sequence[int], python: str = "", **variables: str
) -> list[float]:
    """Returns the images a second from each of `steps` to the next, by when Python prints `step N/` for them."""
    lines, _ = _run(arguments, ALL_CORES, variables, python)
    times = [next(when for when, line in lines if f"step {step}/" in line) for step in steps]
    spans = zip(itertools.pairwise(steps), itertools.pairwise(times), strict=True)
    return [round(batch_size * (last - first) / (end - start), 3) for (first, last), (start, end) in spans]


def peak_mib(arguments: Sequence[object]) -> int:
    """Returns the most memory that Python takes with `arguments`, its children's included."""
    return _run(arguments, ALL_CORES, {})[1]


def reported(arguments: Sequence[object], cores: slice = ALL_CORES, python: str = "", **variables: str) -> Figures:
    """Returns what Python prints as JSON in its last line."""
    lines, peak = _run(arguments, cores, variables, python)
    return json.loads(lines[-1][1]) | {"peak_mib": peak}


def _run(
    arguments: Sequence[object], cores: slice, variables: dict[str, str], python: str = ""
) -> tuple[list[tuple[float, str]], int]:
    """Its lines with their times, and in MiB its peak resident size plus the most that its children held privately."""
    allowed = sorted(os.sched_getaffinity(0))
    process = subprocess.Popen(
        [python or sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)} | variables,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed[cores]),
    )
    assert process.stdout is not None
    samples, done = [0], threading.Event()
    sampler = threading.Thread(target=_sample_children, args=(psutil.Process(process.pid), samples, done))
    sampler.start()
    try:
        lines = [(time.perf_counter(), line) for line in process.stdout]
    finally:
        done.set()
        sampler.join()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}:\n{''.join(line for _, line in lines[-40:])}")
    return lines, round((usage.ru_maxrss * 1024 + max(samples)) / 2**20)


def _sample_children(process: psutil.Process, samples: list[int], done: threading.Event) -> None:
    while not done.wait(2):
        with suppress(psutil.Error):
            samples.append(sum(child.memory_full_info().uss for child in process.children(recursive=True)))
