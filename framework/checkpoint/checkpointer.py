"""A run's checkpoints on their way to the disk and, if it has one, to its remote store."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from framework.checkpoint.record import RunRecord
from framework.checkpoint.remote.mirror import Mirror
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writer import BackgroundWriter
from framework.config.derived import checkpoint_dir
from framework.config.node import stored_cfg
from framework.errors import UserError
from framework.runtime.log import logger

# Launchers kill a process 30 seconds after its signal.
_PARTING_SECONDS = 10


class Checkpointer:
    """Every process calls every method."""

    def __init__(self, record: RunRecord) -> None:
        cfg = stored_cfg(record.config)
        self.store = CheckpointStore(checkpoint_dir(cfg))
        self._url, self._patience = cfg.CHECKPOINT.REMOTE, cfg.CHECKPOINT.REMOTE_TIMEOUT
        self._mirror = Mirror(self._url, record, self.store) if self._url else None
        self._writer = BackgroundWriter(self.store, cfg, self._mirror)

    def write(self, checkpoint: dict[str, Any], is_sharded: bool) -> None:
        self._writer.write(checkpoint, is_sharded)

    @property
    def holds_copy(self) -> bool:
        return self._writer.holds_copy

    def wait_for_disk(self) -> None:
        self._writer.wait()

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()
        if self._mirror:
            self._mirror.raise_if_refused()

    def finish(self, stop_if_signalled: Callable[[], None]) -> None:
        """Until the remote store has the whole run."""
        if not self._mirror:
            return
        self._mirror.request()
        if not self._mirror.wait(self._patience, stop_if_signalled):
            raise UserError(
                f"The run is finished and saved on this machine, but {self._url} has failed for {self._patience:g} s "
                "(CHECKPOINT.REMOTE_TIMEOUT). The same command uploads it."
            )
        logger.info(f"The run is mirrored in {self._url}")

    def part(self) -> None:
        """After a signal, when the machine may be about to go."""
        self._writer.wait()
        if self._mirror:
            self._mirror.request()
            if not self._mirror.wait(_PARTING_SECONDS):
                logger.warning(f"The last checkpoint is on this machine alone: {self._url} could not be reached.")

    def close(self) -> None:
        # A write that is still going on means that the run has failed, and that failure is the one to report.
        with suppress(Exception):
            self._writer.wait()
        if self._mirror:
            self._mirror.close(_PARTING_SECONDS)
