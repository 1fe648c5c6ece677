"""Uploads a run's new files and newest checkpoint, and deletes the outdated remote checkpoints."""

from pathlib import Path

from framework.checkpoint.config_diff import refuse_other_run
from framework.checkpoint.record import RunRecord
from framework.checkpoint.remote.store import (
    CHECKPOINTS,
    EVENTS,
    Remote,
    complete_checkpoints,
    is_checkpoint_file,
    is_run_file,
)
from framework.checkpoint.remote.upload import PendingUpload
from framework.checkpoint.store import CheckpointStore, step_of
from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import stored_cfg
from framework.weights.sharded_folder import STATE, listed_files


class AwaitingShards(Exception):
    """Raised while another host has yet to upload its shards."""


class Uploader:
    """Uploads files that have changed. It skips those already sent, so an interrupted call can simply be repeated."""

    def __init__(self, remote: Remote, record: RunRecord) -> None:
        self._remote, self._record, self._cfg = remote, record, stored_cfg(record.config)
        self._folder, self._store = output_dir(self._cfg), CheckpointStore(checkpoint_dir(self._cfg))
        self._sent: dict[str, tuple[int, int]] = {}
        self._shards: set[str] = set()
        self._is_claimed = False

    def send_shards(self, upload: PendingUpload) -> None:
        for name, file in upload.files.items():
            if name != STATE:
                self._send(file, f"{CHECKPOINTS}/{upload.name}/{name}")

    def send_run(self, upload: PendingUpload | None) -> None:
        """Uploads the logs and weight files, and then the newest checkpoint. Only rank 0 calls this."""
        files = [path for path in self._store.paths().values() if path.suffix]
        if not self._is_claimed:
            refuse_other_run(self._cfg, self._remote.record(), self._record)
            self._remote.put_record(self._record)
            self._is_claimed = True
        local = (*self._folder.glob("*"), *self._folder.glob(f"{EVENTS}/*"))
        names = sorted(filter(is_run_file, (file.relative_to(self._folder).as_posix() for file in local)), reverse=True)
        for name in names:  # so that model_step_*.pth is uploaded before model_final.pth is replaced
            self._send(self._folder / name, name)
        self._remote.remove(set(filter(is_run_file, self._remote.files(EVENTS))) - set(names))
        if upload:
            self._prune(upload.name, self._send_folder(upload))
        elif files:
            self._send(files[-1], name := f"{CHECKPOINTS}/{files[-1].name}")
            self._prune(files[-1].name, {name})

    def _send_folder(self, upload: PendingUpload) -> set[str]:
        """Uploads a sharded checkpoint, and returns its files' names. state.pth goes last, and marks it complete."""
        folder = f"{CHECKPOINTS}/{upload.name}"
        self.send_shards(upload)
        names = {f"{folder}/{name}" for name in listed_files(upload.files[STATE])}
        if missing := names - self._remote.checkpoint_files():
            raise AwaitingShards(f"{min(missing)} has not come from its host")
        self._send(upload.files[STATE], f"{folder}/{STATE}")
        return names | {f"{folder}/{STATE}"}

    def _prune(self, checkpoint: str, newest: set[str]) -> None:
        """Deletes outdated checkpoints. Later steps and unknown shards of this one stay: another host may be ahead."""
        step, files = step_of(checkpoint) or 0, self._remote.checkpoint_files()
        kept = [each for each in complete_checkpoints(files) if each <= step][-self._cfg.CHECKPOINT.KEEP :]

        def is_outdated(name: str) -> bool:
            if not is_checkpoint_file(name.partition("/")[2]):
                return False
            of_step = step_of(name.split("/")[1].removesuffix(".partial"))
            if of_step == step:
                return name not in newest and (name.endswith(".pth") or name in self._shards)
            return of_step is not None and of_step < step and of_step not in kept

        # state.pth is deleted first, so that a folder with missing shards never looks complete.
        self._remote.remove(sorted(filter(is_outdated, files), key=lambda name: not name.endswith(".pth")))
        self._shards = newest

    def _send(self, file: Path, name: str) -> None:
        status = file.stat()
        if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
            self._remote.put(file, name)
            self._sent[name] = version
