"""Keeping CHECKPOINT.REMOTE up to date while training goes on."""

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
    """A thread uploads the newest checkpoint. Those that were superseded meanwhile are left out."""

    def __init__(self, url: str, record: RunRecord, store: CheckpointStore) -> None:
        self._remote, self._store, self._rank = Remote(url), store, comm.rank()
        self._uploader = Uploader(self._remote, record)
        self._newest: Written | None = None
        self._parcels: list[PendingUpload] = []  # the one under way, and the one that is next
        self._requests = self._served = 0
        self._failing_since: float | None = None
        self._warned_at: float | None = None
        self._refusal: UserError | None = None
        self._change, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)

    def offer(self, written: Written | None) -> None:
        """A new checkpoint, which is one file if `written` is None."""
        self._newest = written
        if not (written and written.waits):
            self.request()

    def request(self) -> None:
        written = self._newest
        if written is None and self._rank == 0:
            newest = [*self._store.paths().values()][-1:]
            written = next((Written(path, visible_files(path)) for path in newest if path.is_dir()), None)
        if self._rank != 0 and not (written and written.own_files):
            return
        if not self._requests:
            discard_stale_uploads(self._store.folder, self._rank)
        parcel = written and PendingUpload(written.folder, written.own_files, self._rank)
        with self._change:
            self._replace_parcels([*self._parcels[:1], parcel] if parcel else [])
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
        """Every process calls this. False if the uploads that remain have all failed for `patience` seconds.

        It polls, so that no process waits inside a collective for as long as an upload takes.
        """
        started = time.monotonic()
        while True:
            self.raise_if_refused()
            is_busy, since = self.is_busy(), self._failing_since
            has_hope = is_busy and (since is None or time.monotonic() < max(since, started) + patience)
            any_is_busy, any_has_hope = comm.all_reduce_max(is_busy, has_hope)
            if not any_has_hope:
                return not any_is_busy
            between()
            time.sleep(_POLL_SECONDS)

    def close(self, grace_seconds: float) -> None:
        """An upload that is going well gets that long to finish."""
        deadline = time.monotonic() + grace_seconds
        while self.is_busy() and self._failing_since is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with self._change:
            self._is_closed = True
            self._replace_parcels([])
            self._change.notify()

    def _serve(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._is_closed or self.is_busy())
                if self._is_closed:
                    return
                self._replace_parcels(self._parcels[-1:])
                requests, parcel = self._requests, next(iter(self._parcels), None)
            try:
                if self._rank == 0:
                    self._uploader.send_run(parcel)
                elif parcel:
                    self._uploader.send_shards(parcel)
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
                self._replace_parcels([each for each in self._parcels if each is not parcel])
                self._served, self._failing_since, self._warned_at = requests, None, None

    def _replace_parcels(self, kept: list[PendingUpload]) -> None:
        for parcel in set(self._parcels) - set(kept):
            parcel.discard()
        self._parcels = kept

    def _pause_after(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        # A file that is gone has usually just made way for a newer checkpoint's.
        may_pass = (
            isinstance(error, AwaitingShards | FileNotFoundError) and now < self._failing_since + _WARNING_SECONDS
        )
        if not may_pass and (self._warned_at is None or now > self._warned_at + _WARNING_SECONDS):
            self._warned_at = now
            logger.warning(
                f"The upload to {self._remote.url} has failed, and will be retried. The checkpoints on this machine "
                f"are whole. {self._remote.describe(error)}",
                extra=FROM_ANY_RANK,
            )
        with self._change:
            pause = min(max((now - self._failing_since) / 4, 0.2), _LONGEST_PAUSE_SECONDS)
            self._change.wait_for(lambda: self._is_closed, pause)
