"""Adds and verifies the checksum of a checkpoint or a weight file.

torch.load checks nothing, and would load a changed byte. The zip's own CRCs leave out its directory, where one bit can
turn a tensor into garbage. So a CRC of the whole file is added, as the zip's comment.
"""

import functools
import mmap
import os
import struct
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from framework.errors import UserError
from framework.weights.sharded_folder import STATE, listed_files

_LABEL, _DIGITS = b"visionrig crc32 ", 8


def add_checksum(path: Path) -> None:
    with path.open("rb+") as file:
        file.seek(-2, os.SEEK_END)  # the length of the comment, of which torch.save writes none
        file.write(struct.pack("<H", len(_LABEL) + _DIGITS) + _LABEL)
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            digits = b"%08x" % zlib.crc32(content)
        file.write(digits)


def has_checksum(path: Path) -> bool:
    """Tells whether the file ends in Visionrig's checksum, without verifying it."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(-len(_LABEL) - _DIGITS, os.SEEK_END)
        return file.read(len(_LABEL)) == _LABEL
    return False


def size_and_crc(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, _crc(path.absolute(), status.st_size, status.st_ctime_ns)


def is_intact(path: Path) -> bool:
    """Tells whether a file, or every file of a sharded checkpoint's folder, matches its checksum."""
    if path.is_dir():
        return is_intact(path / STATE) and all(
            (path / name).is_file() and size_and_crc(path / name) == tuple(entry)
            for name, entry in listed_files(path / STATE).items()
        )
    try:
        path.open("rb").close()
        status = path.stat()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return _verify(path.absolute(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=16)
def _verify(path: Path, *version: int) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[-len(_LABEL) - _DIGITS : -_DIGITS] == _LABEL:
                with memoryview(content)[:-_DIGITS] as summed:
                    return b"%08x" % zlib.crc32(summed) == content[-_DIGITS:]
        with zipfile.ZipFile(path) as archive:  # saved again by a user, or of format 1
            return archive.testzip() is None
    except Exception:  # what a damaged file raises depends on the byte at which it goes wrong
        return False


@functools.lru_cache(maxsize=4096)
def _crc(path: Path, *version: int) -> int:
    with path.open("rb") as file:
        return functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), iter(lambda: file.read(1 << 22), b""), 0)
