"""Reads and writes .predicted.json, by which the files that `predict` wrote are told from those edited since."""

import hashlib
import json  # which, unlike msgspec's, keeps file names that are not UTF-8
from contextlib import suppress
from pathlib import Path

import msgspec

from framework.errors import UserError
from framework.io.files import has_mark, write_text

LEDGER, PREDICTIONS = ".predicted.json", "predictions.json"

_FORMAT = 2  # format 1 has only `files`


class Original(msgspec.Struct, frozen=True):
    """The image that a copy was made from, or the video of a frame. `path` leads there from the output folder."""

    path: str
    digest: str


class Ledger(msgspec.Struct):
    """What `predict` has written in one folder. A file has several digests while it is being replaced.

    Attributes:
        files: the digests that each file of `--format`'s dataset may have, by its path inside the folder.
        originals: the original of each of those files that is in images/, by the file's digest.
        predictions: the digests that predictions.json may have.
    """

    format: int = _FORMAT
    files: dict[str, list[str]] = {}
    originals: dict[str, Original] = {}
    predictions: list[str] = []


def read_ledger(folder: Path) -> Ledger:
    """Returns the folder's ledger. One that is missing or damaged is empty, and so vouches for no file."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        content = json.loads((folder / LEDGER).read_bytes())
        if content["format"] > _FORMAT:
            raise UserError(f"{folder / LEDGER} was written by a newer Visionrig. Upgrade, or use another folder.")
        return msgspec.convert(content | {"format": _FORMAT}, Ledger)
    return Ledger()


def write_ledger(folder: Path, ledger: Ledger) -> None:
    write_text(folder / LEDGER, json.dumps(msgspec.to_builtins(ledger)) + "\n")


def has_predictions(folder: Path) -> bool:
    """Returns whether the folder has a predictions.json that starts as `predict` writes it."""
    return has_mark(folder / PREDICTIONS, rb'\A\[\r?\n\{"file": ".*, "predictions": \[')


def digest_of(file: Path) -> str:
    """Returns a file's SHA-256, or "" if there is no such file or it cannot be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as content:
                return hashlib.file_digest(content, "sha256").hexdigest()
    return ""
