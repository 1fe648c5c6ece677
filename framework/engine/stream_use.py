"""Noticing a stream of DATASETS.STREAMS that nothing reads."""

from collections.abc import Iterable
from typing import Any

from framework.errors import UserError, some_of
from framework.runtime.log import logger
from framework.structures import Batch, Streams

_ADVICE = "A step function reads one as batch.streams[NAME]. DATASETS.STREAMS.NAME null drops one."


class StreamUse:
    """Notes which streams the step functions and the hooks read, and reports the others."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._read: set[str] = set()
        self._has_checked = False

    def watch(self, batch: Batch) -> None:
        if isinstance(batch.streams, Streams):
            self._names, batch.streams.read = list(batch.streams), self._read

    def check(self, readers: Iterable[Any], is_new_run: bool) -> None:
        """Reports, once, the streams that this start's first step left unread.

        Where the `readers` are all built in, none ever will be read. A plugin may begin after a warm-up.
        """
        unread, self._has_checked = "" if self._has_checked else self._unread(), True
        if not unread:
            return
        if is_new_run and all(getattr(each, "func", each).__module__.startswith("framework.") for each in readers):
            raise UserError(f"DATASETS.STREAMS has {unread}, which SOLVER.STEP does not read. {_ADVICE}")
        logger.warning(f"DATASETS.STREAMS has {unread}, which nothing read in the first step. {_ADVICE}")

    def check_at_end(self) -> None:
        if unread := self._unread():
            logger.warning(f"No step since this start has read {unread} of DATASETS.STREAMS, or trained on its images.")

    def _unread(self) -> str:
        return some_of(names) if (names := [repr(name) for name in self._names if name not in self._read]) else ""
