"""The checkpoints folder."""

import re
from pathlib import Path
from typing import Any

from framework.checkpoint.checksum import add_checksum, is_whole
from framework.errors import UserError, some_of
from framework.log import logger
from framework.weights.torch_file import check_format, load_plain, save_plain
from framework.weights.weight_file import FORMAT

_NAME = re.compile(r"step_(\d+)\.pth")


class CheckpointStore:
    """A checkpoint is a weight file with the training state added, so MODEL.WEIGHTS can name one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> dict[int, Path]:
        """By step, oldest first."""
        found = ((int(name[1]), path) for path in self.folder.glob("*") if (name := _NAME.fullmatch(path.name)))
        return dict(sorted(found))

    def save(self, checkpoint: dict[str, Any], keep: int) -> None:
        """The old ones go only once the new one is on the disk."""
        for path in self.folder.glob(".step_*.partial"):
            path.unlink()
        save_plain(checkpoint, self.folder / f"step_{checkpoint['training']['iter']:08d}.pth", add_checksum)
        for path in list(self.paths().values())[:-keep]:
            path.unlink()

    def load_newest(self, mmap: bool = False) -> dict[str, Any] | None:
        """The newest good one, or None if there are none at all. With `mmap`, no tensor is read until it is used."""
        paths = list(self.paths().values())[::-1]
        for path in filter(is_whole, paths):
            checkpoint = load_plain(path, mmap)
            if isinstance(checkpoint, dict):
                check_format(checkpoint, FORMAT, path)
                if "training" in checkpoint:
                    return checkpoint
        if paths:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged: {some_of(path.name for path in paths)}. Restore one "
                "from a copy. To start afresh, delete that folder and give another OUTPUT_DIR."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames those that `load_newest` passed over, which would else be kept in place of good ones."""
        for path in [path for later, path in self.paths().items() if later > step]:
            renamed = path.replace(path.with_name(f"{path.name}.damaged"))
            logger.warning(f"{path} is damaged, so the run goes back to step {step}. The file is now {renamed.name}.")
