"""Writing checkpoints while training goes on."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from framework.checkpoint.folder import note_saved
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import output_dir
from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.device import choose_device
from framework.distributed.process_group import timeout

if TYPE_CHECKING:
    from framework.checkpoint.remote.mirror import Mirror


class BackgroundWriter:
    """Writes checkpoints on a thread. It takes one at a time, so a slow disk delays the run and cannot fill memory."""

    def __init__(self, store: CheckpointStore, cfg: Config, mirror: "Mirror | None") -> None:
        self._store, self._keep, self._cfg = store, cfg.CHECKPOINT.KEEP, cfg
        self._mirror = mirror
        self._job: Future[None] | None = None
        self._freed: Future[None] | None = None

    def write(self, checkpoint: dict[str, Any], is_sharded: bool) -> None:
        """Starts writing a checkpoint, whose content must not change from here on. It is collective."""
        self.wait()
        if is_sharded and comm.is_gpu_only():  # no gloo, so no group for the thread
            self._save_shards(checkpoint, None)
        elif is_sharded:
            self._start(self._save_shards, checkpoint, self._own_group)
        elif comm.rank() == 0:
            self._start(self._save_unsharded, checkpoint)

    def wait(self) -> None:
        """Waits until the last checkpoint is on the disk, and raises any error from writing it."""
        job, self._job = self._job, None
        if job:
            job.result()

    @property
    def holds_copy(self) -> bool:
        """Tells whether the thread still has a checkpoint in memory."""
        return self._freed is not None and not self._freed.done()

    def raise_if_failed(self) -> None:
        if self._job and self._job.done():
            self.wait()

    @functools.cached_property
    def _own_group(self) -> Any:
        """Returns a process group for the thread, whose collectives must not interleave with those of training."""
        return dist.new_group(backend="gloo", timeout=timeout(self._cfg.DISTRIBUTED.TIMEOUT, choose_device(self._cfg)))

    def _start(self, function: Callable[..., None], *arguments: Any) -> None:
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._job = thread.submit(function, *arguments)
        # A job counts as done before its arguments are freed, and freeing tensors beside training takes a while.
        self._freed = thread.submit(lambda: None)
        thread.shutdown(wait=False)

    def _save_unsharded(self, checkpoint: dict[str, Any]) -> None:
        self._store.save(checkpoint, self._keep)
        note_saved(output_dir(self._cfg))
        if self._mirror:
            self._mirror.offer(None)

    def _save_shards(self, checkpoint: dict[str, Any], process_group: Any) -> None:
        from framework.checkpoint.sharded import save_sharded

        mirror = self._mirror
        written = save_sharded(self._store, checkpoint, self._keep, process_group, mirror.is_busy if mirror else bool)
        if comm.rank() == 0:
            note_saved(output_dir(self._cfg))
        if mirror:
            mirror.offer(written)
