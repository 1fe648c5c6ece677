"""Downloads a run from remote storage before it resumes."""

import shutil
import time
from pathlib import Path

from framework.checkpoint.config_diff import refuse_other_run
from framework.checkpoint.record import RunRecord
from framework.checkpoint.remote.store import CHECKPOINTS, EVENTS, Remote, complete_checkpoints, is_run_file
from framework.checkpoint.store import CheckpointStore, remove
from framework.config.derived import output_dir
from framework.config.node import Config
from framework.errors import UserError, is_disk_full
from framework.io.files import atomic_write
from framework.runtime.log import logger
from framework.weights.checksum import is_intact
from framework.weights.sharded_folder import STATE, listed_files

_LONGEST_WAIT_SECONDS, _RETRY_SECONDS = 60, 2
# A wrong key, a missing bucket, and botocore's errors for no key at all. Retrying fixes none of them.
_PERMANENT_ERRORS = (
    "PermissionError",
    "FileNotFoundError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
)


def fetch_run(cfg: Config, store: CheckpointStore, local: RunRecord | None, local_step: int) -> None:
    """Downloads the newest intact checkpoint after `local_step`. Without a `local` run, an outage is an error."""
    remote = Remote(cfg.CHECKPOINT.REMOTE)
    deadline = time.monotonic() + min(_LONGEST_WAIT_SECONDS, cfg.CHECKPOINT.REMOTE_TIMEOUT)
    while True:
        try:
            return _fetch(cfg, remote, store, local, local_step)
        except Exception as error:
            if isinstance(error, UserError) or is_disk_full(error):
                raise
            problem = f"CHECKPOINT.REMOTE: {remote.url} cannot be used ({remote.describe(error)})."
            if type(error).__name__ in _PERMANENT_ERRORS:
                raise UserError(f"{problem} Check the URL, that its bucket exists, and the credentials.") from None
        if local:
            logger.warning(f"{problem} The run goes on from this machine's checkpoint.")
            return None
        if time.monotonic() >= deadline:
            raise UserError(f"{problem} It may hold a checkpoint, so the run does not start afresh. Try again later.")
        logger.warning(f"{problem} Trying again.")
        time.sleep(_RETRY_SECONDS)


def _fetch(cfg: Config, remote: Remote, store: CheckpointStore, local: RunRecord | None, local_step: int) -> None:
    remote.probe()
    refuse_other_run(cfg, remote.record(), local)
    checkpoints = complete_checkpoints(remote.checkpoint_files())
    if not checkpoints:
        return
    staging = store.folder / ".fetching"
    try:
        for step, name in reversed(checkpoints.items()):
            if step <= local_step:
                break
            if _download(remote, name, staging):
                # The checkpoint is moved in last, so that after a kill here everything is fetched again.
                _fetch_run_files(remote, output_dir(cfg), overwrite=True)
                remove(store.folder / name)
                (staging / name).replace(store.folder / name)
                logger.info(f"Fetched the checkpoint of step {step} from {remote.url}")
                return
            logger.warning(f"{remote.url}/{CHECKPOINTS}/{name} is damaged, and is passed over.")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if not local:
        raise UserError(
            f"Every checkpoint in {remote.url} is damaged. To start afresh, give another CHECKPOINT.REMOTE."
        )
    _fetch_run_files(remote, output_dir(cfg), overwrite=False)


def _download(remote: Remote, name: str, folder: Path) -> bool:
    """Downloads one checkpoint into `folder`, and returns whether it is intact."""
    first = name if name.endswith(".pth") else f"{name}/{STATE}"
    try:
        remote.get(f"{CHECKPOINTS}/{first}", folder / first)
        if first != name and is_intact(folder / first):
            for shard in listed_files(folder / first):
                remote.get(f"{CHECKPOINTS}/{name}/{shard}", folder / name / shard)
    except FileNotFoundError:
        return False
    return is_intact(folder / name)


def _fetch_run_files(remote: Remote, folder: Path, overwrite: bool) -> None:
    if overwrite:
        for file in (folder / EVENTS).glob("events.out.tfevents.*.visionrig"):
            file.unlink()
    for name in filter(is_run_file, remote.files() | remote.files(EVENTS)):
        if overwrite or not (folder / name).exists():
            with atomic_write(folder / name) as partial:
                remote.get(name, partial)
