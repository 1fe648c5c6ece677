"""A file lock that keeps a second run out of a run's folders.

The operating system releases the lock when its process ends, even by a kill, so a leftover .lock file blocks nothing.
filelock closes it in forked children, which therefore cannot keep it after their parent's death.
"""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import Config
from framework.distributed import comm
from framework.errors import UserError
from framework.runtime.log import logger

_WAIT_SECONDS = 3.0  # for a run that is just exiting


@contextmanager
def lock_run_folders(cfg: Config) -> Iterator[None]:
    """Locks OUTPUT_DIR and CHECKPOINT.DIR on rank 0 for the block. It is collective, and may be nested."""
    folders = {"OUTPUT_DIR": output_dir(cfg)} | ({"CHECKPOINT.DIR": checkpoint_dir(cfg)} if cfg.CHECKPOINT.DIR else {})
    with ExitStack() as locks:
        for key, folder in folders.items():
            comm.run_on_rank0(lambda: locks.enter_context(_lock(folder.resolve(), key)))  # noqa: B023
        yield


@contextmanager
def _lock(folder: Path, key: str) -> Iterator[None]:
    path = folder / ".lock"
    if not re.fullmatch(r"(process \d+ on .*)?", _read_holder(path)):
        raise UserError(f"{path} is another program's, and would be replaced. Give another {key}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise UserError(f"{key}: {folder} cannot be written to: {error.strerror}.") from None
    # A soft lock would outlive a killed run. A singleton lets the thread that holds the lock take it again.
    lock = FileLock(path, _WAIT_SECONDS, is_singleton=True, fallback_to_soft=False, on_acquired=_write_holder)
    try:
        lock.acquire()
    except Timeout:
        holder = _read_holder(path) or "another process"
        raise UserError(f"{folder} is in use by another run: {holder}. Stop that one, or give another {key}.") from None
    except OSError as error:
        logger.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    try:
        yield
    finally:
        if lock.lock_counter <= 1:
            with suppress(OSError):  # Windows cannot delete an open file
                path.unlink()
        lock.release()


def _read_holder(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _write_holder(descriptor: int) -> None:
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
