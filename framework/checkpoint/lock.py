"""Keeps a second run out of a run's folders."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import Config
from framework.distributed import comm
from framework.runtime.lock import lock_folder

_WAIT_SECONDS = 3.0  # for a run that is just exiting
_locked_runs: list[Path] = []  # on every rank


@contextmanager
def lock_run_folders(cfg: Config) -> Iterator[None]:
    """Locks OUTPUT_DIR and CHECKPOINT.DIR on rank 0 for the block. It is collective, and may be nested."""
    folders = {"OUTPUT_DIR": output_dir(cfg)} | ({"CHECKPOINT.DIR": checkpoint_dir(cfg)} if cfg.CHECKPOINT.DIR else {})
    with ExitStack() as locks:
        for key, folder in folders.items():
            lock = lock_folder(folder.resolve() / ".lock", key, "run", _WAIT_SECONDS)
            comm.run_on_rank0(lambda: locks.enter_context(lock))  # noqa: B023
        _locked_runs.append(own := output_dir(cfg).resolve())
        locks.callback(_locked_runs.remove, own)
        yield


def is_under_way(cfg: Config) -> bool:
    """Tells whether this process is inside `lock_run_folders` for the config's OUTPUT_DIR."""
    return output_dir(cfg).resolve() in _locked_runs
