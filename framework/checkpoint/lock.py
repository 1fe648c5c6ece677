"""Keeping a second run out of a folder.

The lock is the kernel's, so it ends with its process, however that ends. The file alone means nothing.
"""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import Config
from framework.distributed import comm
from framework.errors import UserError
from framework.runtime.log import logger

_WAIT_SECONDS = 3.0  # for a run that is on its way out

# By file and thread. A forked worker has to close these, or it would keep the lock after its parent's death.
_held: dict[tuple[Path, int], int] = {}


def _close_inherited() -> None:
    while _held:
        os.close(_held.popitem()[1])


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def lock_run_folders(cfg: Config) -> Iterator[None]:
    """Rank 0 holds the run's folders for the block, which may be inside another such. Every process calls this."""
    folders = {"OUTPUT_DIR": output_dir(cfg)} | ({"CHECKPOINT.DIR": checkpoint_dir(cfg)} if cfg.CHECKPOINT.DIR else {})
    with ExitStack() as locks:
        for key, folder in folders.items():
            comm.run_on_rank0(lambda: locks.enter_context(_locked(folder, key)))  # noqa: B023
        yield


@contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    path = folder.resolve() / ".lock"
    owner = (path, threading.get_ident())
    if owner in _held or sys.platform == "win32":
        yield
        return
    _held[owner] = _acquire(path, key)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(_held.pop(owner))


def _acquire(path: Path, key: str) -> int:
    deadline = time.monotonic() + _WAIT_SECONDS
    with suppress(FileNotFoundError):  # its holder may be on its way out
        content = path.read_bytes() if path.is_file() else b""
        if content and not re.fullmatch(rb"process \d+ on .*", content):
            raise UserError(f"{path} is another program's, and would be replaced. Give another {key}.")
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"{key}: {path.parent} cannot be written to: {error.strerror}.") from None
        if _try_lock(descriptor, path):
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            return descriptor
        holder = os.read(descriptor, 300).decode(errors="replace") or "another process"
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise UserError(f"{path.parent} is in use by another run: {holder}. Stop that one, or give another {key}.")
        time.sleep(0.1)


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its last holder may have deleted the file since it was opened here.
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        logger.warning(f"{path.parent} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
        return True
