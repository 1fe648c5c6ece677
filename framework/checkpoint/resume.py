"""Finding the run that a config would continue."""

import json
from pathlib import Path
from typing import Any

from framework.checkpoint.changes import advice, continued_config
from framework.checkpoint.fetching import fetch_run
from framework.checkpoint.record import FINAL_WEIGHTS, RunRecord
from framework.checkpoint.store import AllDamaged, CheckpointStore
from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import Config, get_cfg
from framework.distributed import group
from framework.distributed.platforms.torchrun import launch_id, may_be_restarted
from framework.errors import UserError
from framework.files import write_text
from framework.weights.weight_file import stored_vocabulary


def saved_record(cfg: Config) -> RunRecord | None:
    """The record of the run that `cfg` would continue, or None if nothing is saved. Every process calls this."""
    store = CheckpointStore(checkpoint_dir(cfg))
    newest = group.all_gather(max(store.paths(), default=0))
    if max(newest) > newest[0] and not cfg.CHECKPOINT.REMOTE:
        raise UserError(
            f"Rank {newest.index(max(newest))} has a checkpoint of step {max(newest)} in {store.folder}, which rank 0 "
            "cannot see. Rank 0 may be on any host, so put that folder on a disk that all of them share, or set "
            "CHECKPOINT.REMOTE."
        )
    if cfg.CHECKPOINT.REMOTE:
        group.from_main(lambda: _catch_up(cfg, store))
    return group.from_main(lambda: _record_in(_newest(cfg, store)))


def _catch_up(cfg: Config, store: CheckpointStore) -> None:
    try:
        checkpoint = _newest(cfg, store)
    except AllDamaged:
        checkpoint = None
    if local := _record_in(checkpoint):
        continued_config(cfg, local, local.first_world_size)  # another run's files are not to be overwritten
    fetch_run(cfg, store, local, checkpoint["training"]["iter"] if checkpoint else 0)


def _record_in(checkpoint: dict[str, Any] | None) -> RunRecord | None:
    if checkpoint is None:
        return None
    training = checkpoint["training"]
    return RunRecord(
        checkpoint["config"], training["first_world_size"], stored_vocabulary(checkpoint), training["data"]
    )


def _newest(cfg: Config, store: CheckpointStore) -> dict[str, Any] | None:
    folder = output_dir(cfg)
    earlier = _earlier_checkpoint_dir(folder) or store.folder
    if earlier.resolve() != store.folder.resolve() and CheckpointStore(earlier).paths():
        raise UserError(
            f"{folder} holds a run whose checkpoints are in {earlier}, not in {store.folder}. To continue it, set "
            "CHECKPOINT.DIR to that folder, or move them. For another run, give another OUTPUT_DIR."
        )
    checkpoint = store.load_newest(only_header=True)
    if checkpoint is None and (folder / FINAL_WEIGHTS).exists():
        raise UserError(f"{folder} holds a finished run's weights, but no checkpoint to resume. {advice(cfg)}")
    return checkpoint


def _earlier_checkpoint_dir(folder: Path) -> Path | None:
    earlier = get_cfg()
    try:
        earlier.merge_from_file(folder / "config.yaml")
    except UserError:
        return None
    earlier.OUTPUT_DIR = folder
    return checkpoint_dir(earlier)


def first_world_size(cfg: Config, saved: RunRecord | None) -> int:
    """The processes at the run's first start, by which its batch is scaled. Every process calls this."""
    if saved:
        return saved.first_world_size
    if cfg.SOLVER.SCALE_WITH_WORLD_SIZE == "none" or not may_be_restarted():
        return group.world_size()
    return group.from_main(lambda: _size_of_launch(output_dir(cfg) / ".launch.json"))


def _size_of_launch(file: Path) -> int:
    """torchrun may restart a run on other processes before its first checkpoint."""
    sizes = json.loads(file.read_bytes()) if file.exists() else {}
    size = sizes.get(launch_id(), group.world_size())
    write_text(file, json.dumps({launch_id(): size}))
    return size
