"""Hashing the bytes of image files. A file is read again only once its size or its times have changed."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from stat import S_ISREG

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from framework.annotations.index import Index
from framework.annotations.packs import short_hash
from framework.io.files import atomic_write
from framework.runtime.log import progress_bar

Hashes = NDArray[np.int64]

_THREADS, _CHUNK = 16, 256  # reading waits for the disk, and hashing releases the GIL


def image_hashes(index: Index) -> Hashes:
    """Returns 64 bits of each image's SHA-256."""
    if index.spans is not None:
        return index.spans[:, 3]
    folder = os.path.join(os.path.abspath(index.folder or ""), "")
    return file_hashes([os.path.join(folder, index.name(position)) for position in range(len(index))], index.source)


def file_hashes(paths: Sequence[str], source: str | os.PathLike[str]) -> Hashes:
    """Hashes the files' contents, through a cache that is named by `source`. An unreadable file's hash is 0.

    One process reads them, while others that share the cache wait for it.
    """
    from framework.annotations.cache import cache_file, drop_unused

    file = cache_file("hashes", ("sha256", os.path.abspath(source)), ".npy")
    stamps = np.fromiter(_stamps(paths), np.int64, len(paths))
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        known = np.zeros((2, 1), np.int64)  # the stamps in order, and their hashes
        with suppress(OSError, ValueError, EOFError):
            known = np.load(file).reshape(2, -1)
            os.utime(file)
        places = np.searchsorted(known[0], stamps).clip(max=known.shape[1] - 1)
        hashes, unknown = known[1, places], np.flatnonzero((known[0, places] != stamps) | (stamps == 0))
        if len(unknown):
            hashes[unknown] = _read_all([paths[position] for position in unknown.tolist()])
            order = np.argsort(stamps)
            with suppress(OSError), atomic_write(file) as partial, partial.open("wb") as opened:
                np.save(opened, np.stack([stamps[order], hashes[order]]))
                drop_unused(file.parent)
    return hashes


def _stamps(paths: Sequence[str]) -> Iterator[int]:
    """Yields a hash of each file's path, size and times, or 0 if it could change again and keep those."""
    from framework.annotations.folder import clock_tick_ns

    started = time.time_ns()
    for path in paths:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            yield 0
            continue
        changed = max(status.st_mtime_ns, status.st_ctime_ns)
        is_recent = abs(started - changed) < clock_tick_ns(changed)
        facts = b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns) + os.fsencode(path)
        yield 0 if is_recent else int.from_bytes(hashlib.blake2b(facts, digest_size=8).digest(), signed=True)


def _read_all(paths: list[str]) -> list[int]:
    hashes: list[int] = []
    with ThreadPoolExecutor(_THREADS) as pool, progress_bar("Hashing images", len(paths), unit="image") as bar:
        for start in range(0, len(paths), _CHUNK):
            hashes += pool.map(_read, paths[start : start + _CHUNK])
            bar.update(len(hashes) - bar.n)
    return hashes


def _read(path: str) -> int:
    with suppress(OSError, ValueError):
        if S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return short_hash(hashlib.file_digest(file, "sha256"))
    return 0
