"""The hook that writes the metrics as TensorBoard events."""

import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from framework import HOOKS, Hook, Runner

_PREFIX, _SUFFIX = "events.out.tfevents.", ".visionrig"


@HOOKS.register("tensorboard", affects_training=False)
class TensorBoardEventWriter(Hook):
    """Writes an event file for each start of the run. On resume, it first removes the events after the checkpoint.

    Files are named by their first step, since TensorBoard reads them in the order of their names.
    """

    priority = "LOWEST"

    def __init__(self, output_dir: Path) -> None:
        self._folder = output_dir / "tensorboard"
        self._file: BinaryIO | None = None
        self._synced: tuple[str, int] | None = None  # the newest file's name and length at the last save

    def before_run(self, runner: Runner) -> None:
        if runner.rank != 0 or runner.was_finished:
            return
        self._first_step = runner.logged_until + 1
        newest, length = self._synced or (f"{_PREFIX}{self._first_step:010d}", 0)
        for path in self._folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            if path.name > newest:
                path.unlink()
            elif path.name == newest and path.stat().st_size > length:
                os.truncate(path, length)

    def after_log(self, runner: Runner) -> None:
        if runner.rank != 0:
            return
        event = Event(wall_time=time.time(), step=runner.metrics["iter"])
        for name, value in runner.metrics.items():
            if name not in ("iter", "epoch"):
                event.summary.value.add(tag=name.encode(errors="replace"), simple_value=value)
        file = self._file or self._open()
        RecordWriter(file).write(event.SerializeToString())
        file.flush()

    def before_save(self, runner: Runner) -> None:
        if self._file:
            os.fsync(self._file.fileno())
            self._synced = Path(self._file.name).name, self._file.tell()

    def state_dict(self) -> dict[str, Any]:
        return {"synced": self._synced}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._synced = state["synced"]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> BinaryIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder / f"{_PREFIX}{self._first_step:010d}.{time.time_ns()}{_SUFFIX}").open("wb")
        # The second tells a TensorBoard that is running to forget the steps that are redone.
        for event in (
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=self._first_step, session_log=SessionLog(status=SessionLog.START)),
        ):
            RecordWriter(self._file).write(event.SerializeToString())
        return self._file
