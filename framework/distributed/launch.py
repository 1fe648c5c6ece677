"""`--num-procs`: running a function as the ranks of one machine.

torchrun does this too, but it always exits 1 under a report of its own. Here the first failure is the only
one printed, and decides the exit status.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tqdm import tqdm

from framework.distributed.environment import RENDEZVOUS, cores_per_process, placement
from framework.errors import print_failure
from framework.runtime.signals import exit_on_second_interrupt, record_stop_signals

_GRACE_SECONDS = 10
_START_METHOD = "spawn"  # each rank has to import torch under its own OMP_NUM_THREADS


def launch(function: Callable[[], object], num_procs: int, report_death: Callable[[str], None]) -> int:
    """Returns the exit status. The first process to fail ends the others. A signal to stop is passed on to all."""
    context: Any = multiprocessing.get_context(_START_METHOD)
    first_status = context.Value("i", 0)
    with tempfile.TemporaryDirectory(prefix="visionrig-") as folder, record_stop_signals() as received:
        processes = [
            context.Process(target=_run_rank, args=(function, _variables(rank, num_procs, folder), first_status))
            for rank in range(num_procs)
        ]
        try:
            for process in processes:
                process.start()
            codes = _wait_for_end_or_failure(processes, received)
            # Without the lock: a process that was killed may have been holding it.
            status = first_status.get_obj()
            if received and any(codes) and status.value not in (1, 2):
                return 128 + received[0]
            for rank, code in enumerate(codes):
                if code and (code < 0 or not status.value):
                    status.value = status.value or 1
                    ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                    print(f"error: rank {rank} {ending}.", file=sys.stderr)
                    report_death(f"Rank {rank} of this host {ending}.")
            return status.value
        finally:
            _end(processes)


def _variables(local_rank: int, num_procs: int, folder: str) -> dict[str, str]:
    """This process may itself be one of several, one a host."""
    host = placement()
    variables: dict[str, object] = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, cores_per_process(host) // num_procs)),
        "RANK": host.rank * num_procs + local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": host.world_size * num_procs,
        "LOCAL_WORLD_SIZE": num_procs,
    }
    if host.world_size == 1:
        variables[RENDEZVOUS] = f"file://{Path(folder, 'store')}"
        if sys.platform == "linux":
            variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    return {name: str(value) for name, value in variables.items()}


def _wait_for_end_or_failure(processes: list[Any], received: list[int]) -> list[int | None]:
    is_passed_on = False
    while True:
        if received and not is_passed_on:
            is_passed_on = True
            for process in processes:
                process.terminate()  # not as SIGINT: a terminal sends them its own, and two mean no waiting
        codes = [process.exitcode for process in processes]
        if any(codes) or None not in codes:
            return codes
        # A dead rank's workers keep its sentinel open for a while, hence the time limit.
        wait([process.sentinel for process, code in zip(processes, codes, strict=True) if code is None], timeout=0.2)


def _end(processes: list[Any]) -> None:
    alive = [process for process in processes if process.is_alive()]
    for process in alive:
        process.terminate()
    for process in alive:
        process.join(_GRACE_SECONDS / len(alive))
        process.kill()
        process.join()


def _run_rank(function: Callable[[], object], variables: dict[str, str], first_status: Any) -> None:
    os.environ.update(variables)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a rank that is ended would leak
    threading.Thread(target=_exit_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    try:
        with exit_on_second_interrupt():
            function()
    except (Exception, KeyboardInterrupt) as error:
        with first_status.get_lock():
            if first_status.value == 0:
                first_status.value = print_failure(error)
        # An orderly exit could wait for ever on a process group whose other members are mid-collective.
        os._exit(1)


def _exit_with(launcher: BaseProcess) -> None:
    launcher.join()
    os._exit(1)
