"""The checkpoints folder."""

import re
from pathlib import Path
from typing import Any

from framework.errors import UserError
from framework.weights.torch_file import check_format, load_plain, save_plain
from framework.weights.weight_file import FORMAT

_NAME = re.compile(r"step_(\d+)\.pth")


class CheckpointStore:
    """A checkpoint is a weight file with the training state added, so MODEL.WEIGHTS can name one."""

    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / "checkpoints"

    def paths(self) -> list[Path]:
        """Oldest first."""
        steps = {path: int(found[1]) for path in self.folder.glob("*") if (found := _NAME.fullmatch(path.name))}
        return sorted(steps, key=steps.__getitem__)

    def save(self, checkpoint: dict[str, Any], keep: int) -> None:
        save_plain(checkpoint, self.folder / f"step_{checkpoint['training']['iter']:08d}.pth")
        for path in [*self.paths()[:-keep], *self.folder.glob(".*.partial")]:
            path.unlink()

    def load_newest(self, mmap: bool = False) -> dict[str, Any] | None:
        """With `mmap`, no tensor is read until it is used."""
        paths = self.paths()
        if not paths:
            return None
        try:
            checkpoint = load_plain(paths[-1], mmap)
            if not isinstance(checkpoint, dict) or "training" not in checkpoint:
                raise UserError(f"{paths[-1]} is not a checkpoint.")
        except UserError as error:
            advice = f"Delete it to resume from {paths[-2].name}." if len(paths) > 1 else "There is no earlier one."
            raise UserError(f"{error} {advice}") from None
        check_format(checkpoint, FORMAT, paths[-1])
        return checkpoint
