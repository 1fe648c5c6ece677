"""A file lock that keeps a second command out of a folder.

The operating system releases the lock when its process ends, even by a kill, so a leftover lock file blocks nothing.
filelock closes it in forked children, which therefore cannot keep it after their parent's death.
"""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from framework.errors import UserError
from framework.runtime.log import logger


@contextmanager
def lock_folder(path: Path, key: str, job: str, wait_seconds: float = 0) -> Iterator[None]:
    """Holds the lock file `path`. Messages name the option `key` that chose its folder, and the kind of `job`."""
    folder = path.parent
    if not re.fullmatch(r"(process \d+ on .*)?", _read_holder(path)):
        raise UserError(f"{path} is another program's, and would be replaced. Give another {key}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise UserError(f"{key}: {folder} cannot be written to: {error.strerror}.") from None
    # A soft lock would outlive a killed run. A singleton lets the thread that holds the lock take it again.
    lock = FileLock(path, wait_seconds, is_singleton=True, fallback_to_soft=False, on_acquired=_write_holder)
    try:
        lock.acquire()
    except Timeout:
        holder = _read_holder(path) or "another process"
        raise UserError(
            f"{folder} is in use by another {job}: {holder}. Stop that one, or give another {key}."
        ) from None
    except OSError as error:
        logger.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second {job} out of it.")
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
