"""The checkpoints folder."""

import itertools
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.migration import migrate
from framework.errors import UserError, some_of
from framework.io.files import has_mark, partial_path, require_ours
from framework.runtime.log import logger
from framework.weights.checksum import add_checksum, has_checksum, is_intact
from framework.weights.sharded_folder import STATE, read_folder
from framework.weights.torch_file import check_format, load_plain, save_plain
from framework.weights.weight_file import FORMAT

_NAME = re.compile(r"step_(\d{8,})(\.pth)?")
_PARTIAL = re.compile(r"\.step_\d{8,}\.pth\.partial")
SHARD_FOLDER = re.compile(r"shards_[0-9a-f]{8}")


class AllDamaged(UserError):
    """The folder has checkpoints, but none of them is intact."""


def step_of(name: str) -> int | None:
    """Returns the step in the name of a checkpoint's file or folder, or None for any other name."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


class CheckpointStore:
    """Loads, saves and deletes checkpoints. Each is a weight file with the training state, or a shard folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_of(self, step: int, is_sharded: bool = False) -> Path:
        return self.folder / f"step_{step:08d}{'' if is_sharded else '.pth'}"

    def paths(self) -> dict[int, Path]:
        """Returns the checkpoints by step, oldest first, intact or not. A folder counts once it has state.pth."""
        return {step: path for step, path in self._entries() if _may_be_ours(_main_file(path))}

    def refuse_foreign_files(self) -> None:
        """Refuses a file that has a checkpoint's name, and that is not one."""
        for _, path in self._entries():
            require_ours(_main_file(path), _may_be_ours, "Move it away, or give another OUTPUT_DIR or CHECKPOINT.DIR.")

    def save(self, checkpoint: dict[str, Any], keep: int) -> None:
        """Writes an unsharded checkpoint and, once that is on the disk, deletes all but the newest `keep`."""
        for path in self.folder.glob(".step_*"):
            if _PARTIAL.fullmatch(path.name):
                path.unlink()
        path = self.path_of(checkpoint["training"]["iter"])
        save_plain(checkpoint, path, add_checksum)
        self.keep_only(list(self.paths())[-keep:], path)

    def keep_only(self, steps: Collection[int], newest: Path) -> None:
        """Deletes the checkpoints of all other steps. Several hosts may do this to one folder at once."""
        for step, path in self._entries():
            if path != newest and (step not in steps or path.stem == newest.stem):
                remove(path)

    def load_newest(self, only_header: bool = False) -> dict[str, Any] | None:
        """Returns the newest intact checkpoint, migrated, or None if there are none. `only_header` reads no tensors."""
        paths = list(self.paths().values())[::-1]
        for path in filter(is_intact, paths):
            checkpoint = load_plain(path / STATE if path.is_dir() else path, only_header or path.is_dir())
            if isinstance(checkpoint, dict):
                check_format(checkpoint, FORMAT, path)
                if "training" in checkpoint:
                    return migrate(read_folder(path) if path.is_dir() and not only_header else checkpoint)
        if paths:
            shared = " A sharded one needs the files of every host." if any(map(Path.is_dir, paths)) else ""
            raise AllDamaged(
                f"Every checkpoint in {self.folder} is damaged: {some_of(path.name for path in paths)}.{shared} "
                "Restore one from a copy. To start afresh, give another OUTPUT_DIR."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints after `step`, which would otherwise be kept in place of intact ones."""
        for path in [path for later, path in self.paths().items() if later > step]:
            names = (path.with_name(f"{path.name}{'.damaged' * count}") for count in itertools.count(1))
            path.replace(renamed := next(name for name in names if not name.exists()))
            logger.warning(f"{path} is damaged, so the run goes back to step {step}. It is now {renamed.name}.")

    def _entries(self) -> list[tuple[int, Path]]:
        return sorted((step, path) for path in self.folder.glob("*") if (step := step_of(path.name)) is not None)


def remove(path: Path) -> None:
    """Deletes a checkpoint's own files and no others. A folder loses its state.pth before any of its shards."""
    if _is_ours(main := _main_file(path)):
        main.unlink(missing_ok=True)
    if main != path and not main.exists():
        partial_path(main).unlink(missing_ok=True)
        remove_shards(path)
        with suppress(OSError):
            path.rmdir()


def remove_shards(folder: Path, keep: Path | None = None) -> None:
    with suppress(FileNotFoundError):  # another host that shares the disk has just deleted the folder
        for shards in folder.glob("shards_*"):
            if SHARD_FOLDER.fullmatch(shards.name) and shards != keep:
                shutil.rmtree(shards, ignore_errors=True)


def _main_file(path: Path) -> Path:
    return path if path.suffix else path / STATE


def _is_ours(file: Path) -> bool:
    """Tells whether it has our checksum, or is a checkpoint that a user has saved again."""
    with suppress(UserError, TypeError):
        if not file.is_file() or has_checksum(file):
            return file.is_file()
        content = load_plain(file, mmap=True)
        return all(key in content for key in ("format", "config", "training"))
    return False


def _may_be_ours(file: Path) -> bool:
    """Tells whether it is a checkpoint, or looks like a truncated or zeroed one. The latter is never deleted."""
    if not file.is_file():
        return False
    try:
        starts_right = file.stat().st_size == 0 or has_mark(file, rb"\A(PK|\0\0)")
        return _is_ours(file) or (starts_right and not is_intact(file))
    except (FileNotFoundError, UserError):
        if file.exists():
            raise
        return False  # the writer has just deleted it: the upload lists the folder from another thread
