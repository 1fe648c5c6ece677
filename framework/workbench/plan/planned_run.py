"""Finds or makes the plan of `train` with no --config."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from filelock import FileLock

from framework.errors import UserError
from framework.runtime.garbage_collector import import_without_gc
from framework.workbench.plan.plan_file import PLAN, data_root, is_unedited, typed_config, write_plan


def find_plan(overrides: Sequence[str], is_for_others: bool, may_plan: bool) -> Path:
    """Returns plan.yaml in the run's folder, which is OUTPUT_DIR or else output/ and the name of the data's folder.

    Args:
        is_for_others: other processes will train, so this one is to hold neither a GPU nor torch's memory.
        may_plan: a run that has not begun gets a new plan.
    """
    typed = typed_config(overrides)
    if not typed.DATASETS.ROOT:
        raise UserError("Give --data FOLDER, from which a run is planned, or name a recipe or a file with --config.")
    root = data_root(typed)
    folder = Path(
        os.path.expanduser(typed.OUTPUT_DIR or Path("output", (root.parent if root.is_file() else root).name))
    )
    if not may_plan:
        if not (folder / PLAN).exists():
            raise UserError(f"{folder} holds no planned run to evaluate. Train first, or give --config.")
    elif is_for_others:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_plan_unless_begun, folder, root, overrides).result()
    else:
        _plan_unless_begun(folder, root, overrides)
    return folder / PLAN


def _plan_unless_begun(folder: Path, root: Path, overrides: Sequence[str]) -> None:
    """Writes the plan, unless the run has saved, or its user has edited the plan. Until then the data may change."""
    import_without_gc("framework.training")
    from framework.checkpoint.folder import CONFIG, has_saved, holds_run
    from framework.workbench.plan.planning import make_plan

    file, waited_from = folder / PLAN, _stamp(folder / PLAN)
    if holds_run(folder) and not file.exists():
        raise UserError(
            f"{folder} holds a run that was not planned. To continue it, give --config {folder / CONFIG}. To plan a "
            "new one, give another OUTPUT_DIR."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".plan.lock").acquire()  # a launcher's processes all come here
    except OSError as error:
        raise UserError(f"OUTPUT_DIR: {folder} cannot be written to: {error.strerror}.") from None
    with lock:
        if file.exists() and (has_saved(folder) or not is_unedited(file) or _stamp(file) != waited_from):
            print(f"The plan is {file}", flush=True)
            return
        print(f"Planning a run on {root}", flush=True)
        text = write_plan(file, lambda: make_plan(overrides), ["DATASETS.ROOT", str(root)], "Give another OUTPUT_DIR.")
        file.touch()  # even if its text is as it was, so that the processes that wait take it
        print(f"{text}\nThe plan is {file}", flush=True)


def _stamp(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None
