"""The launcher behind `--num-procs`, which runs a function as several ranks on one machine.

Only the first failure is printed, and it decides the exit status. torchrun always exits 1, under a report of its own.
torch.multiprocessing and torch.distributed.elastic would make the launcher import torch before any rank starts.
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
    """Runs `function` in `num_procs` processes, and returns the exit status.

    The first rank to fail ends the others, and a stop signal is forwarded to all. `report_death` gets a message for
    each rank that ends without printing an error itself, such as one that is killed.
    """
    context: Any = multiprocessing.get_context(_START_METHOD)
    first_status = context.Value("i", 0)
    with tempfile.TemporaryDirectory(prefix="visionrig-") as folder, record_stop_signals() as received:
        processes = [
            context.Process(target=_run_rank, args=(function, _rank_environment(rank, num_procs, folder), first_status))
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
            _terminate(processes)


def _rank_environment(local_rank: int, num_procs: int, folder: str) -> dict[str, str]:
    """Returns a rank's environment variables. The launcher may itself be one of several, one on each host."""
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
    is_forwarded = False
    while True:
        if received and not is_forwarded:
            is_forwarded = True
            for process in processes:
                process.terminate()  # not SIGINT: the terminal sends one too, and a second exits without saving
        codes = [process.exitcode for process in processes]
        if any(codes) or None not in codes:
            return codes
        # A dead rank's workers keep its sentinel open for a while, hence the time limit.
        wait([process.sentinel for process, code in zip(processes, codes, strict=True) if code is None], timeout=0.2)


def _terminate(processes: list[Any]) -> None:
    alive = [process for process in processes if process.is_alive()]
    for process in alive:
        process.terminate()
    for process in alive:
        process.join(_GRACE_SECONDS / len(alive))
        process.kill()
        process.join()


def _run_rank(function: Callable[[], object], variables: dict[str, str], first_status: Any) -> None:
    os.environ.update(variables)
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed rank would leak
    threading.Thread(target=_exit_with_launcher, args=(multiprocessing.parent_process(),), daemon=True).start()
    try:
        with exit_on_second_interrupt():
            function()
    except (Exception, KeyboardInterrupt) as error:
        with first_status.get_lock():
            if first_status.value == 0:
                first_status.value = print_failure(error)
        # An orderly exit could wait for ever on a process group whose other members are mid-collective.
        os._exit(1)


def _exit_with_launcher(launcher: BaseProcess) -> None:
    launcher.join()
    os._exit(1)
