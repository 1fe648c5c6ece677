"""The hook that sends a run to Weights & Biases."""

import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from framework import HOOKS, TrackedRun, Tracker

# An offline run's file is a LevelDB log after a header of its own: blocks of chunks, each a record or a part of one.
_BLOCK, _FILE_HEADER = 32768, 7  # bytes
_CHUNK_HEADER = struct.Struct("<IHB")  # its checksum, length and kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


@HOOKS.register("wandb", affects_training=False)
class WeightsAndBiases(Tracker):
    """Sends the config, the scalars and the results to Weights & Biases. W&B's own environment variables apply."""

    title = "W&B"
    requires = ("wandb", "wandb")

    def __init__(
        self,
        project: str = "",
        entity: str = "",
        name: str = "",
        group: str = "",
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
        timeout: float = 20.0,
    ) -> None:
        super().__init__(timeout)
        self._name = name or os.environ.get("WANDB_NAME")
        self._options = {
            "project": project or os.environ.get("WANDB_PROJECT") or "visionrig",
            "entity": entity or None,
            "group": group or None,
            "tags": tags,
            "mode": mode,
        }
        self._run: Any = None
        self._redone: list[int] = []

    def connect(self, run: TrackedRun) -> int:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if self._run is None:  # once it has a run, W&B's client outlasts an outage by itself
            stored = max(map(_last_step_in, run.folder.glob(f"wandb/offline-run-*/run-{run.id}.wandb")), default=0)
            self._run = wandb.init(
                id=run.id,
                name=self._name or run.name,
                dir=run.folder,
                config=run.config,
                resume="allow",
                allow_val_change=True,
                # Those would upload the source, this machine's paths, and a git address that may have a token in it.
                settings=wandb.Settings(console="off", save_code=False, x_disable_meta=True, disable_git=True),
                **self._options,
            )
            self._stored = stored if self._run.offline else 0
            self.url = str(Path(self._run.dir).parent) if self._run.offline else self._run.url or ""
        return max(self._stored, self._run.step - 1)

    def send(self, lines: Sequence[Mapping[str, float]]) -> None:
        for line in lines:
            self._run.log(_scalars(line), step=int(line["iter"]), commit=True)

    def resend(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Updates the summary, and names the first and last redone step in it, since W&B's history cannot change."""
        self._redone += [int(line["iter"]) for line in lines]
        latest = {name: value for line in lines for name, value in _scalars(line).items()}
        self._run.summary.update(latest | {"redone_steps": [self._redone[0], self._redone[-1]]})

    def finish(self, status: str, results: Mapping[str, float]) -> None:
        self._run.summary.update(_scalars({f"results/{name}": value for name, value in results.items()}))
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if status == "finished" else 1)


def _scalars(line: Mapping[str, float]) -> dict[str, Any]:
    return {name.encode(errors="replace").decode(): value for name, value in line.items() if name != "iter"}


def _last_step_in(file: Path) -> int:
    """Returns the last step that an offline run's file has. A kill loses those that W&B had not yet written."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = map(Record.FromString, _read_records(file))
    return max((record.history.step.num for record in records if record.HasField("history")), default=0)


def _read_records(file: Path) -> Iterator[bytes]:
    """Yields the records of a LevelDB log, up to the place where it was cut off."""
    record, place = b"", _FILE_HEADER
    with file.open("rb") as blocks:
        while block := blocks.read(_BLOCK):
            while place + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, place)
                start = place + _CHUNK_HEADER.size
                place = start + length
                if place > len(block):
                    return
                record = block[start:place] if kind in (_WHOLE, _FIRST) else record + block[start:place]
                if kind in (_WHOLE, _LAST):
                    yield record
            place = 0
