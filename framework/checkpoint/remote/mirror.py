"""Keeps CHECKPOINT.REMOTE up to date from a background thread."""

import threading
import time
from collections.abc import Callable

from framework.checkpoint.record import RunRecord
from framework.checkpoint.remote.store import Remote
from framework.checkpoint.remote.upload import PendingUpload, discard_stale_uploads
from framework.checkpoint.remote.uploader import AwaitingShards, Uploader
from framework.checkpoint.sharded import Written, visible_files
from framework.checkpoint.store import CheckpointStore
from framework.distributed import comm
from framework.errors import UserError
from framework.runtime.log import FROM_ANY_RANK, logger

_POLL_SECONDS, _LONGEST_PAUSE_SECONDS, _WARNING_SECONDS = 0.05, 10, 60


class Mirror:
    """Uploads the newest checkpoint in a thread, with retries. One that is superseded before its turn is skipped."""

    def __init__(self, url: str, record: RunRecord, store: CheckpointStore) -> None:
        self._remote, self._store, self._rank = Remote(url), store, comm.rank()
        self._uploader = Uploader(self._remote, record)
        self._newest: Written | None = None
        self._uploads: list[PendingUpload] = []  # the one under way, and the one that is next
        self._requests = self._served = 0
        self._failing_since: float | None = None
        self._warned_at: float | None = None
        self._refusal: UserError | None = None
        self._change, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)

    def offer(self, written: Written | None) -> None:
        """Records a new checkpoint, and requests its upload unless it has to wait. None stands for a single file."""
        self._newest = written
        if not (written and written.waits):
            self.request()

    def request(self) -> None:
        """Asks the thread to upload the newest checkpoint and the run's other files."""
        written = self._newest
        if written is None and self._rank == 0:
            newest = [*self._store.paths().values()][-1:]
            written = next((Written(path, visible_files(path)) for path in newest if path.is_dir()), None)
        if self._rank != 0 and not (written and written.own_files):
            return
        if not self._requests:
            discard_stale_uploads(self._store.folder, self._rank)
        upload = written and PendingUpload(written.folder, written.own_files, self._rank)
        with self._change:
            self._keep_uploads([*self._uploads[:1], upload] if upload else [])
            self._requests += 1
            self._change.notify()
            if self._requests == 1:
                self._thread.start()

    def is_busy(self) -> bool:
        return self._served < self._requests

    def raise_if_refused(self) -> None:
        if self._refusal:
            raise self._refusal

    def wait(self, patience: float, between: Callable[[], None] = lambda: None) -> bool:
        """Waits for all ranks' uploads, and returns False if those left have been failing for `patience` seconds.

        It is collective. It polls, calling `between` each time, so that no rank sits in one collective for a whole
        upload.
        """
        started = time.monotonic()
        while True:
            self.raise_if_refused()
            is_busy, since = self.is_busy(), self._failing_since
            is_worth_waiting = is_busy and (since is None or time.monotonic() < max(since, started) + patience)
            any_is_busy, any_is_worth_waiting = comm.all_reduce_max(is_busy, is_worth_waiting)
            if not any_is_worth_waiting:
                return not any_is_busy
            between()
            time.sleep(_POLL_SECONDS)

    def close(self, grace_seconds: float) -> None:
        """Stops the thread. An upload that is not failing gets `grace_seconds` to finish."""
        deadline = time.monotonic() + grace_seconds
        while self.is_busy() and self._failing_since is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with self._change:
            self._is_closed = True
            self._keep_uploads([])
            self._change.notify()

    def _serve(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._is_closed or self.is_busy())
                if self._is_closed:
                    return
                self._keep_uploads(self._uploads[-1:])
                requests, upload = self._requests, next(iter(self._uploads), None)
            try:
                if self._rank == 0:
                    self._uploader.send_run(upload)
                elif upload:
                    self._uploader.send_shards(upload)
            except UserError as error:
                self._refusal, self._failing_since = error, time.monotonic()
                return
            except Exception as error:
                if not (isinstance(error, FileNotFoundError) and requests < self._requests):  # else it was superseded
                    self._pause_after(error)
                continue
            if self._warned_at is not None:
                logger.info(f"{self._remote.url} is up to date again.")
            with self._change:
                self._keep_uploads([each for each in self._uploads if each is not upload])
                self._served, self._failing_since, self._warned_at = requests, None, None

    def _keep_uploads(self, kept: list[PendingUpload]) -> None:
        for upload in set(self._uploads) - set(kept):
            upload.discard()
        self._uploads = kept

    def _pause_after(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        # A missing file has usually just been replaced by a newer checkpoint's.
        is_transient = (
            isinstance(error, AwaitingShards | FileNotFoundError) and now < self._failing_since + _WARNING_SECONDS
        )
        if not is_transient and (self._warned_at is None or now > self._warned_at + _WARNING_SECONDS):
            self._warned_at = now
            logger.warning(
                f"The upload to {self._remote.url} has failed, and will be retried. The checkpoints on this machine "
                f"are intact. {self._remote.describe(error)}",
                extra=FROM_ANY_RANK,
            )
        with self._change:
            pause = min(max((now - self._failing_since) / 4, 0.2), _LONGEST_PAUSE_SECONDS)
            self._change.wait_for(lambda: self._is_closed, pause)
