"""Trains several configs side by side, each in a process of its own and on GPUs that are free."""

import functools
import math
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from framework.config.node import Config
from framework.distributed.cores import CORES_VARIABLE, usable_cores
from framework.distributed.launch import launch
from framework.errors import Interrupted, UserError, print_failure
from framework.runtime.log import logger
from framework.runtime.memory import ask_for_huge_pages
from framework.runtime.signals import exit_on_second_interrupt, record_stop_signals
from framework.workbench.sweep.gpus import busy_gpus, variables_for

CONSOLE = "console.txt"

_START_METHOD = "spawn"  # each run has to import torch under its own threads and GPUs
_POLL_SECONDS = 0.2
_GPU_POLL_SECONDS = 5.0


class Job(Protocol):
    """A run, as the pool sees it."""

    name: str

    def config(self) -> Config: ...

    def should_stop(self) -> bool:
        """Called often while it runs."""

    def end(self, failure: str) -> None:
        """Called when its process has ended, but not by a signal to the sweep. `failure` is empty if all is well."""


@dataclass
class _Running:
    job: Job
    process: Any
    gpus: list[str]
    console: Path
    is_stopping: bool = False


class Pool:
    """Runs jobs. `gpus` is empty if they need none, and `at_once` by default as many as those allow, or else 1."""

    def __init__(self, gpus: list[str], at_once: int | None, num_procs: int) -> None:
        if gpus and num_procs > len(gpus):
            raise UserError(f"--num-procs {num_procs} needs as many GPUs for each run, and there are {len(gpus)}.")
        self._gpus, self._num_procs = gpus, num_procs
        groups = max(1, len(gpus) // num_procs)
        self._at_once = at_once or groups
        self._runs_on_a_gpu = math.ceil(self._at_once / groups)
        self._running: list[_Running] = []
        self._next_look, self._has_said_it_waits = 0.0, False

    def run(self, jobs: Iterator[Job], most: int) -> None:
        """Runs up to `most` jobs, and takes each only when there is room. On a signal, all save and stop."""
        # On a CPU the results depend on the number of threads, which must not change when fewer runs are left.
        cores = max(1, usable_cores() // (min(self._at_once, max(most, 1)) if self._gpus else self._at_once))
        with record_stop_signals() as received:
            try:
                waiting = None
                while not received:
                    while len(self._running) < self._at_once and (waiting := waiting or next(jobs, None)):
                        if (gpus := self._take_gpus()) is None:
                            break
                        self._start(waiting, gpus, cores)
                        waiting = None
                    if not (self._running or waiting):
                        return
                    self._watch(lambda: bool(received))
            finally:
                for each in self._running:
                    each.process.terminate()  # not SIGINT: the terminal sends one too, and a second exits unsaved
                while self._running:
                    self._watch(lambda: True)
        raise Interrupted("A signal stopped the sweep. The same command continues it.", received[0])

    def _take_gpus(self) -> list[str] | None:
        """Returns the next run's GPUs, or None if it has to wait."""
        if not self._gpus:
            return []
        if time.monotonic() < self._next_look:
            return None
        load = Counter(gpu for each in self._running for gpu in each.gpus)
        busy = busy_gpus(self._gpus).difference(load)
        free = sorted(
            (gpu for gpu in self._gpus if gpu not in busy and load[gpu] < self._runs_on_a_gpu), key=load.__getitem__
        )
        if len(free) >= self._num_procs:
            return free[: self._num_procs]
        if not (self._running or self._has_said_it_waits):
            self._has_said_it_waits = True
            logger.info(
                f"Waiting for a GPU, since these are in use: {', '.join(sorted(busy))}. "
                "To share one with another program, name it: MODEL.DEVICE cuda:0"
            )
        self._next_look = time.monotonic() + _GPU_POLL_SECONDS
        return None

    def _start(self, job: Job, gpus: list[str], cores: int) -> None:
        cfg, variables = job.config(), variables_for(gpus) if gpus else {}
        if self._at_once > 1:
            threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // self._num_procs)))
            variables |= {CORES_VARIABLE: str(cores), "OMP_NUM_THREADS": threads}
        (console := Path(cfg.OUTPUT_DIR, CONSOLE)).parent.mkdir(parents=True, exist_ok=True)
        console.write_bytes(b"")
        context: Any = multiprocessing.get_context(_START_METHOD)
        process = context.Process(target=_run_job, args=(cfg, self._num_procs, variables, console))
        process.start()
        self._running.append(_Running(job, process, gpus, console))
        logger.info(f"{job.name}: started" + (f" on GPU {', '.join(gpus)}" if gpus else ""))

    def _watch(self, is_interrupted: Callable[[], bool]) -> None:
        """Waits briefly, and then sees to the runs that have ended or should."""
        # A dead run's workers keep its sentinel open for a while, hence the time limit.
        wait([each.process.sentinel for each in self._running], _POLL_SECONDS)
        for each in list(self._running):
            if (code := each.process.exitcode) is not None:
                self._running.remove(each)
                self._next_look = 0.0
                if not (code and is_interrupted()):
                    each.job.end(_describe_failure(code, each.console) if code else "")
            elif not (each.is_stopping or is_interrupted()) and each.job.should_stop():
                each.is_stopping = True
                each.process.terminate()


def _describe_failure(code: int, console: Path) -> str:
    if code < 0:
        return f"It was killed by signal {-code}."
    with console.open("rb") as file:
        file.seek(max(0, console.stat().st_size - 4000))
        text = f"\n{file.read().decode(errors='replace').strip()}"
    _, is_users_mistake, message = text.rpartition("\nerror: ")
    return message if is_users_mistake else text.rpartition("\n")[2] or f"It exited with status {code}."


def _run_job(cfg: Config, num_procs: int, variables: dict[str, str], console: Path) -> None:
    os.environ.update(variables)
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed run would leak
    threading.Thread(target=_exit_with_sweep, args=(multiprocessing.parent_process(),), daemon=True).start()
    sys.stdout = sys.stderr = file = console.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)
    ask_for_huge_pages()
    try:
        with exit_on_second_interrupt():
            work = functools.partial(_train, cfg)
            sys.exit(launch(work, num_procs, lambda _: None) if num_procs > 1 else work())
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(print_failure(error))


def _train(cfg: Config) -> None:
    from framework.training import train

    train(cfg)


def _exit_with_sweep(sweep: Any) -> None:
    """Ends a run whose sweep was killed at once, so that the next start finds its folder and its GPU free."""
    sweep.join()
    os._exit(1)
