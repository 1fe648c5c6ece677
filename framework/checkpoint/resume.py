"""Finding the run that a config would continue."""

import json
from pathlib import Path
from typing import Any

from framework.annotations.trained_split import Split
from framework.checkpoint.config_diff import advice, continue_config, list_changes
from framework.checkpoint.folder import CONFIG, claim_for_training, has_saved, require_own_model_file
from framework.checkpoint.record import BEST_WEIGHTS, FINAL_WEIGHTS, RunRecord
from framework.checkpoint.store import AllDamaged, CheckpointStore
from framework.config.derived import checkpoint_dir, output_dir, scaled
from framework.config.node import Config, get_cfg
from framework.distributed import comm
from framework.distributed.platforms.torchrun import launch_id, may_be_restarted
from framework.errors import UserError
from framework.io.files import write_text
from framework.weights.weight_file import stored_split, stored_vocabulary


def saved_record(cfg: Config) -> RunRecord | None:
    """Returns the record of the run that `cfg` would continue, or None if nothing is saved. It is collective.

    It claims the run's files, and refuses a folder in which the run would destroy anything.
    """
    store = CheckpointStore(checkpoint_dir(cfg))
    comm.run_on_rank0(lambda: claim_for_training(cfg))
    newest = comm.all_gather_object(max(store.paths(), default=0))
    if max(newest) > newest[0] and not cfg.CHECKPOINT.REMOTE:
        raise UserError(
            f"Rank {newest.index(max(newest))} has a checkpoint of step {max(newest)} in {store.folder}, which rank 0 "
            "cannot see. Rank 0 may be on any host, so put that folder on a disk that all of them share, or set "
            "CHECKPOINT.REMOTE."
        )
    if cfg.CHECKPOINT.REMOTE:
        comm.run_on_rank0(lambda: _fetch_from_remote(cfg, store))
    return comm.run_on_rank0(lambda: _read_and_check_record(cfg, store))


def _fetch_from_remote(cfg: Config, store: CheckpointStore) -> None:
    try:
        checkpoint = _read_newest_header(cfg, store)
    except AllDamaged:
        checkpoint = None
    if local := record_in(checkpoint):
        continue_config(cfg, local, local.first_world_size)  # another run's files are not to be overwritten
    for file in (output_dir(cfg) / name for name in (FINAL_WEIGHTS, BEST_WEIGHTS)):
        if file.exists() and not (local or _has_same_settings(cfg)):
            raise UserError(f"{file} is another run's, and would be replaced. {advice(cfg)}")
    from framework.checkpoint.remote.download import fetch_run

    fetch_run(cfg, store, local, checkpoint["training"]["iter"] if checkpoint else 0)


def saved_config(folder: Path) -> Config | None:
    """Returns a run's config.yaml, or None if it has none that can be read."""
    cfg = get_cfg()
    try:
        cfg.merge_from_file(folder / CONFIG, imports_plugins=False)
    except UserError:
        return None
    cfg.OUTPUT_DIR = folder
    return cfg


def record_in(checkpoint: dict[str, Any] | None) -> RunRecord | None:
    if checkpoint is None:
        return None
    training = checkpoint["training"]
    return RunRecord(
        config=checkpoint["config"],
        first_world_size=training["first_world_size"],
        vocabulary=stored_vocabulary(checkpoint),
        data=training["data"],
        split=stored_split(checkpoint),
        earlier=Split.from_stored(training["earlier_split"]),
        plugins=training["plugins"],
        directions=training["directions"],
        optional_hooks=training["optional_hooks"],
        architecture=checkpoint.get("architecture"),
        format=checkpoint["format"],
        is_finished=bool(training["stopped_of"]) and not training["mid_step"],
    )


def _read_newest_header(cfg: Config, store: CheckpointStore) -> dict[str, Any] | None:
    folder = output_dir(cfg)
    earlier = checkpoint_dir(saved_config(folder) or cfg)
    if earlier.resolve() != store.folder.resolve() and CheckpointStore(earlier).paths():
        raise UserError(
            f"{folder} holds a run whose checkpoints are in {earlier}, not in {store.folder}. To continue it, set "
            "CHECKPOINT.DIR to that folder, or move them. For another run, give another OUTPUT_DIR."
        )
    return store.load_newest(only_header=True)


def _read_and_check_record(cfg: Config, store: CheckpointStore) -> RunRecord | None:
    record, folder = record_in(_read_newest_header(cfg, store)), output_dir(cfg)
    require_own_model_file(cfg, record.config if record else None)
    own = {
        Path(cfg.CHECKPOINT.MODEL_FILE).resolve(),
        *(folder.resolve() / name for name in (FINAL_WEIGHTS, BEST_WEIGHTS)),
    }
    for key in ("MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"):
        if not record and cfg.at(key) and Path(cfg.at(key)).resolve() in own:
            raise UserError(
                f"{cfg.at(key)} is {key}, and the run would replace it. Give the run other paths to write to."
            )
    if record is None:
        _refuse_to_start_over(cfg)
    return record


def _refuse_to_start_over(cfg: Config) -> None:
    """Refuses a fresh start in a folder whose run has had a checkpoint, or that has another run's best weights."""
    folder = output_dir(cfg)
    if (folder / FINAL_WEIGHTS).exists():
        raise UserError(f"{folder} holds a finished run's weights, {FINAL_WEIGHTS}, but no checkpoint. {advice(cfg)}")
    has_best = (folder / BEST_WEIGHTS).exists()
    if has_saved(folder) or (has_best and not _has_same_settings(cfg)):
        raise UserError(
            f"{folder / (BEST_WEIGHTS if has_best else 'metrics.jsonl')} is of a run that has no checkpoint in "
            f"{checkpoint_dir(cfg)}. A new run would replace it. To continue that one, restore them. {advice(cfg)}"
        )


def _has_same_settings(cfg: Config) -> bool:
    """Tells whether the config.yaml in OUTPUT_DIR is of this run."""
    earlier = saved_config(output_dir(cfg))
    return earlier is not None and not list_changes(scaled(cfg, comm.world_size()), earlier.to_dict())


def first_world_size(cfg: Config, saved: RunRecord | None) -> int:
    """Returns the number of processes at the run's first start, by which its batch is scaled. It is collective."""
    if saved:
        return saved.first_world_size
    if cfg.SOLVER.SCALE_WITH_WORLD_SIZE == "none" or not may_be_restarted():
        return comm.world_size()
    return comm.run_on_rank0(lambda: _size_of_launch(output_dir(cfg) / ".launch.json"))


def _size_of_launch(file: Path) -> int:
    """Returns this launch's first world size. torchrun may restart with another before the first checkpoint."""
    sizes = json.loads(file.read_bytes()) if file.exists() else {}
    size = sizes.get(launch_id(), comm.world_size())
    write_text(file, json.dumps({launch_id(): size}))
    return size
