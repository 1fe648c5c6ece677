"""Waits for a host that is slow but alive, for longer than DISTRIBUTED.TIMEOUT."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from framework.distributed import comm
from framework.distributed.environment import placement

_POLL_SECONDS = 0.2


@contextmanager
def wait_for_slow_hosts() -> Iterator[None]:
    """Waits at the block's end for every rank, however long that takes. The block must use no collective.

    A thread keeps telling the others whether this process is done, so only a dead one runs into the timeout.
    """
    if comm.world_size() <= placement().local_world_size:
        yield
        return
    is_done, all_done = threading.Event(), Future[None]()
    gpu = torch.cuda.current_device() if comm.is_gpu_only() and torch.cuda.is_available() else None

    def report() -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)
            while comm.all_reduce_max(not is_done.is_set())[0]:
                time.sleep(_POLL_SECONDS)
            all_done.set_result(None)
        except Exception as error:
            all_done.set_exception(error)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
    all_done.result()
