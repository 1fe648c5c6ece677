"""Writes the files that users go on to edit, such as a table for a paper, and tells whether they have.

A hidden file beside each holds the digests of what Visionrig last wrote there.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from framework.errors import UserError
from framework.io.files import atomic_write, has_mark, write_text


def is_replaceable(file: Path, is_earlier_output: Callable[[Path], bool] = lambda _: False) -> bool:
    """Tells whether `write_editable` would lose nothing. `is_earlier_output` judges a file that has no digest."""
    if not file.is_file():
        return not (file.exists() or file.is_symlink())
    return not file.stat().st_size or _is_unedited(file) or (not _record(file).exists() and is_earlier_output(file))


def require_replaceable(file: Path, is_earlier_output: Callable[[Path], bool] = lambda _: False) -> None:
    if not is_replaceable(file, is_earlier_output):
        cause = "it has been edited" if _record(file).exists() else "nothing shows that it is Visionrig's own output"
        raise UserError(f"{file} would be replaced, but {cause}. Delete it, or give another --output.")


def write_editable(file: Path, content: bytes) -> None:
    """Writes the file. One that is there, and that may have been edited, is first renamed to NAME_earlier_N."""
    before = file.read_bytes() if file.is_file() else b""
    if _digest(before) == _digest(content) and _is_unedited(file):
        return
    if before and _digest(before) != _digest(content) and not _is_unedited(file):
        file.rename(next(each for each in numbered(file, "earlier") if not each.exists()))
        before = b""
    # Both, since a kill may come between the two writes.
    write_text(_record(file), "".join(f"{_digest(each)}\n" for each in (content, before) if each))
    with atomic_write(file) as partial:
        partial.write_bytes(content)
    write_text(_record(file), f"{_digest(content)}\n")


def numbered(file: Path, word: str) -> Iterator[Path]:
    """Yields NAME_word_1, NAME_word_2 and so on, with the file's suffix."""
    return (file.with_stem(f"{file.stem}_{word}_{number}") for number in itertools.count(1))


def has_content(file: Path, content: bytes) -> bool:
    return file.is_file() and _digest(file.read_bytes()) == _digest(content)


def _is_unedited(file: Path) -> bool:
    return _record(file).exists() and has_mark(_record(file), _digest(file.read_bytes()).encode())


def _record(file: Path) -> Path:
    return file.with_name(f".{file.name}.sha256")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # git may change the ends of lines
