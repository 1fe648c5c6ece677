"""Writes files atomically, and guards against overwriting files that Visionrig did not write."""

import json
import math
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from framework.errors import UserError

PICTURE_MARK = "Drawn by Visionrig"  # as a JPEG's comment, or a PNG's `Software`


def require_ours(path: Path, is_ours: Callable[[Path], bool], remedy: str) -> None:
    """Raises a UserError, ending in `remedy`, if `path` holds something that `is_ours` does not recognise."""
    if os.path.lexists(path) and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise UserError(f"{path} would be replaced, but nothing shows that it is Visionrig's own output. {remedy}")


def has_mark(path: Path, pattern: bytes) -> bool:
    """Tells whether the file exists, and the regular expression occurs in it."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return re.search(pattern, content) is not None
    return False


def is_own_picture(path: Path) -> bool:
    return has_mark(path, rb"(?s)\A.{0,200}" + PICTURE_MARK.encode())


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames it to `path` if the block raises nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Flushes a folder, so that a rename in it survives a power cut. Windows and some mounted stores cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8. A file that has this text already is left untouched."""
    content = text.encode()
    if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
        with atomic_write(path) as partial:
            partial.write_bytes(content)


def scalars_as_json(scalars: Mapping[str, float | None], indent: int | None = None) -> str:
    """Returns the scalars as JSON and a newline. NaN and infinity, which JSON lacks, become null."""
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in scalars.items()}
    return json.dumps(finite, indent=indent) + "\n"
