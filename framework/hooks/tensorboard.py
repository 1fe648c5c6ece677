"""A run's scalars as TensorBoard events."""

import os
import time
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

EventMark = tuple[str, int]  # the newest file's name, and its length

_PREFIX, _SUFFIX = "events.out.tfevents.", ".visionrig"


class EventFiles:
    """A file for each start of the run. What was written after `mark` is removed, so no step is on the disk twice.

    Files are named by their first step, since TensorBoard reads them in the order of their names.
    """

    def __init__(self, folder: Path, first_step: int, mark: EventMark | None) -> None:
        self._folder, self._first_step, self._mark = folder, first_step, mark
        self._file: BinaryIO | None = None
        newest, length = mark or ("", 0)
        for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            if path.name > newest:
                path.unlink()
            elif path.name == newest and path.stat().st_size > length:
                os.truncate(path, length)

    def write(self, step: int, scalars: dict[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in scalars.items():
            event.summary.value.add(tag=name.encode(errors="replace"), simple_value=value)
        file = self._file or self._start()
        RecordWriter(file).write(event.SerializeToString())
        file.flush()

    def sync(self) -> EventMark | None:
        if self._file:
            os.fsync(self._file.fileno())
            self._mark = Path(self._file.name).name, self._file.tell()
        return self._mark

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _start(self) -> BinaryIO:
        self._folder.mkdir(exist_ok=True)
        self._file = (self._folder / f"{_PREFIX}{self._first_step:010d}.{time.time_ns()}{_SUFFIX}").open("wb")
        # The second tells a TensorBoard that is running to forget the steps that are redone.
        for event in (
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=self._first_step, session_log=SessionLog(status=SessionLog.START)),
        ):
            RecordWriter(self._file).write(event.SerializeToString())
        return self._file
