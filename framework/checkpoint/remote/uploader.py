"""One round of bringing the remote store up to date."""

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
    """Another host has yet to upload its part."""


class Uploader:
    """Nothing is sent twice, so a round that was cut short is simply run again."""

    def __init__(self, remote: Remote, record: RunRecord) -> None:
        self._remote, self._record, self._cfg = remote, record, stored_cfg(record.config)
        self._folder, self._store = output_dir(self._cfg), CheckpointStore(checkpoint_dir(self._cfg))
        self._sent: dict[str, tuple[int, int]] = {}
        self._shards: set[str] = set()
        self._is_ours = False

    def send_shards(self, parcel: PendingUpload) -> None:
        for name, file in parcel.files.items():
            if name != STATE:
                self._send(file, f"{CHECKPOINTS}/{parcel.name}/{name}")

    def send_run(self, parcel: PendingUpload | None) -> None:
        """For rank 0. A checkpoint goes after the lines and weights that came before it."""
        files = [path for path in self._store.paths().values() if path.suffix]
        if not self._is_ours:
            refuse_other_run(self._cfg, self._remote.record(), self._record)
            self._remote.put_record(self._record)
            self._is_ours = True
        local = (*self._folder.glob("*"), *self._folder.glob(f"{EVENTS}/*"))
        names = sorted(filter(is_run_file, (file.relative_to(self._folder).as_posix() for file in local)), reverse=True)
        for name in names:  # in this order, earlier final weights are kept before new ones take their place
            self._send(self._folder / name, name)
        self._remote.remove(set(filter(is_run_file, self._remote.files(EVENTS))) - set(names))
        if parcel:
            self._prune(parcel.name, self._send_folder(parcel))
        elif files:
            self._send(files[-1], name := f"{CHECKPOINTS}/{files[-1].name}")
            self._prune(files[-1].name, {name})

    def _send_folder(self, parcel: PendingUpload) -> set[str]:
        """state.pth goes last."""
        folder = f"{CHECKPOINTS}/{parcel.name}"
        self.send_shards(parcel)
        names = {f"{folder}/{name}" for name in listed_files(parcel.files[STATE])}
        if missing := names - self._remote.checkpoint_files():
            raise AwaitingShards(f"{min(missing)} has not come from its host")
        self._send(parcel.files[STATE], f"{folder}/{STATE}")
        return names | {f"{folder}/{STATE}"}

    def _prune(self, checkpoint: str, newest: set[str]) -> None:
        """Those of later steps stay, and so do unknown shards of this one: another host may be ahead of this one."""
        step, files = step_of(checkpoint) or 0, self._remote.checkpoint_files()
        kept = [each for each in complete_checkpoints(files) if each <= step][-self._cfg.CHECKPOINT.KEEP :]

        def is_outdated(name: str) -> bool:
            if not is_checkpoint_file(name.partition("/")[2]):
                return False
            of_step = step_of(name.split("/")[1].removesuffix(".partial"))
            if of_step == step:
                return name not in newest and (name.endswith(".pth") or name in self._shards)
            return of_step is not None and of_step < step and of_step not in kept

        # A folder stops being a checkpoint before it loses any shard.
        self._remote.remove(sorted(filter(is_outdated, files), key=lambda name: not name.endswith(".pth")))
        self._shards = newest

    def _send(self, file: Path, name: str) -> None:
        status = file.stat()
        if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
            self._remote.put(file, name)
            self._sent[name] = version
