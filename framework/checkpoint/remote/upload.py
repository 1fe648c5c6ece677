"""Keeps a sharded checkpoint's files on disk for as long as their upload takes."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


class PendingUpload:
    """Holds hard links to a checkpoint's files, so that a slow upload can finish after the checkpoint is deleted.

    Attributes:
        name: the checkpoint's name.
        files: the links, by each file's path inside the checkpoint.
    """

    def __init__(self, checkpoint: Path, names: Iterable[str], rank: int) -> None:
        self.name = checkpoint.name
        self._folder = Path(tempfile.mkdtemp(prefix=_prefix(rank), dir=checkpoint.parent))
        self.files = {name: self._folder / str(number) for number, name in enumerate(names)}
        for name, link in self.files.items():
            try:
                os.link(checkpoint / name, link)
            except OSError:
                shutil.copy2(checkpoint / name, link)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def discard_stale_uploads(folder: Path, rank: int) -> None:
    """Deletes the links that a killed run has left."""
    for links in folder.glob(f"{_prefix(rank)}*"):
        shutil.rmtree(links, ignore_errors=True)


def _prefix(rank: int) -> str:
    return f".sending_{rank}_"
