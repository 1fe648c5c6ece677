"""Writing checkpoints while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from framework.checkpoint.store import CheckpointStore


class BackgroundWriter:
    """One at a time, so a slow disk holds the run back and does not fill the memory."""

    def __init__(self, store: CheckpointStore, keep: int) -> None:
        self._store, self._keep = store, keep
        self._job: Future[None] | None = None

    def write(self, checkpoint: dict[str, Any]) -> None:
        """Nothing else may refer to the checkpoint's content."""
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._job = thread.submit(self._store.save, checkpoint, self._keep)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Until the last one is on the disk. Raises what writing it raised."""
        job, self._job = self._job, None
        if job:
            job.result()

    def raise_if_failed(self) -> None:
        if self._job and self._job.done():
            self.wait()
