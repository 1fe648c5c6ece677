"""metrics.jsonl and the TensorBoard events."""

import json
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from framework.files import scalars_as_json

METRICS = "metrics.jsonl"


class ScalarFiles:
    """Appends to both. What they hold after step `keep_until` is dropped, since those steps are about to be redone."""

    def __init__(self, folder: Path, keep_until: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lines = (folder / METRICS).open("a+b")
        self._lines.seek(0)
        kept = 0
        for line in self._lines:
            if not line.endswith(b"\n") or _step_of(line) > keep_until:
                break
            kept += len(line)
        self._lines.truncate(kept)
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=keep_until + 1)

    def write(self, step: int, epoch: int, scalars: dict[str, float]) -> None:
        self._lines.write(scalars_as_json({"iter": step, "epoch": epoch, **scalars}).encode())
        self._lines.flush()
        for name, value in scalars.items():
            self._events.add_scalar(name, value, step)

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _step_of(line: bytes) -> int:
    """A line that is not ours counts as an old one, and is left where it is."""
    try:
        return int(json.loads(line)["iter"])
    except (ValueError, KeyError, TypeError):
        return -1
