"""Whether a config may continue the run in its OUTPUT_DIR."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.components import Component
from framework.config.derived import checkpoint_dir, output_dir, scaled
from framework.config.keys import Key, flat_keys
from framework.config.node import Config, get_cfg, stored_cfg
from framework.config.values import plain
from framework.data.location import path_arguments
from framework.distributed import group
from framework.distributed.environment import may_be_restarted, torchrun_launch
from framework.errors import UserError
from framework.files import write_text
from framework.registry import DATASETS, LR_SCHEDULERS
from framework.task import Vocabulary
from framework.weights.weight_file import stored_vocabulary

FINAL_WEIGHTS = "model_final.pth"
BEST_WEIGHTS = "model_best.pth"

_ABSENT = "(not set)"


@dataclass(frozen=True)
class RunRecord:
    """What makes a run the same run. It is saved with every checkpoint.

    Attributes:
        config: with its batch size and rate as they were resolved at the first start.
        first_world_size: the number of processes at that start.
        data: the datasets' fingerprints.
    """

    config: dict[str, Any]
    first_world_size: int
    vocabulary: Vocabulary
    data: str


def saved_record(cfg: Config) -> RunRecord | None:
    """The record of the run that `cfg` would continue, or None if nothing is saved. Every process calls this."""
    store = CheckpointStore(checkpoint_dir(cfg))
    newest = group.all_gather(max(store.paths(), default=0))
    if max(newest) > newest[0]:
        raise UserError(
            f"Rank {newest.index(max(newest))} has a checkpoint of step {max(newest)} in {store.folder}, which rank 0 "
            "cannot see. Rank 0 may be on any host, so put that folder on a disk that all of them share."
        )
    return group.from_main(lambda: _read_record(cfg, store))


def _read_record(cfg: Config, store: CheckpointStore) -> RunRecord | None:
    folder = output_dir(cfg)
    earlier = _earlier_checkpoint_dir(folder) or store.folder
    if earlier.resolve() != store.folder.resolve() and CheckpointStore(earlier).paths():
        raise UserError(
            f"{folder} holds a run whose checkpoints are in {earlier}, not in {store.folder}. To continue it, set "
            "CHECKPOINT.DIR to that folder, or move them. For another run, give another OUTPUT_DIR."
        )
    checkpoint = store.load_newest(mmap=True)
    if checkpoint is not None:
        training = checkpoint["training"]
        return RunRecord(
            checkpoint["config"], training["first_world_size"], stored_vocabulary(checkpoint), training["data"]
        )
    if (folder / FINAL_WEIGHTS).exists():
        raise UserError(f"{folder} holds a finished run's weights, but no checkpoint to resume. {_advice(cfg)}")
    return None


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
    size = sizes.get(torchrun_launch(), group.world_size())
    write_text(file, json.dumps({torchrun_launch(): size}))
    return size


def continued_config(cfg: Config, saved: RunRecord | None, first_world_size: int) -> Config:
    """`cfg` scaled as at the run's first start. A change that would alter what is learnt is refused."""
    cfg = scaled(cfg, first_world_size)
    if saved is None:
        return cfg
    earlier = stored_cfg(saved.config)
    old, new = dict(_settings(earlier)), dict(_settings(cfg))
    schedule = Component(LR_SCHEDULERS, cfg.SOLVER.LR_SCHEDULER)
    if schedule.takes("optimizer") and schedule.takes("max_iters"):
        # Its saved state would bring the old length back.
        for key in ("SOLVER.MAX_EPOCHS", "SOLVER.MAX_ITER"):
            label = f"{key}, which {schedule} has built in,"
            old[label], new[label] = earlier.at(key), cfg.at(key)
    movable = tuple(_movable_paths(cfg))
    changes = [
        f"  {key} was {old.get(key, _ABSENT)!r}, and is now {new.get(key, _ABSENT)!r}"
        for key in old | new
        if old.get(key, _ABSENT) != new.get(key, _ABSENT) and key not in movable
    ]
    if changes:
        raise UserError("\n".join([f"{output_dir(cfg)} holds a run with other settings:", *changes, _advice(cfg)]))
    return cfg


def refuse_changed_data(saved: RunRecord, fingerprint: str, cfg: Config) -> None:
    if saved.data == fingerprint:
        return
    names = ["DATASETS.TRAIN", *(f"DATASETS.TEST.{number}" for number in range(len(cfg.DATASETS.TEST)))]
    pairs = zip(names, saved.data.split(" "), fingerprint.split(" "), strict=False)
    changed = " and ".join(name for name, old, new in pairs if old != new) or "DATASETS"
    raise UserError(
        f"{output_dir(cfg)} holds a run on other data: the images, labels or classes of {changed} differ. "
        + _advice(cfg)
    )


def _advice(cfg: Config) -> str:
    weights = [output_dir(cfg) / FINAL_WEIGHTS, *CheckpointStore(checkpoint_dir(cfg)).paths().values()][-1]
    keys = "OUTPUT_DIR and CHECKPOINT.DIR" if cfg.CHECKPOINT.DIR else "OUTPUT_DIR"
    return f"To start afresh, give another {keys}. To start from that run's weights, also give MODEL.WEIGHTS {weights}"


def _settings(cfg: Config) -> Iterator[tuple[str, Any]]:
    """Every value that bears on what is learnt, by its dotted key."""
    for name, key in flat_keys().items():
        if not (isinstance(key, Key) and key.free):
            yield from _flattened(name, plain(cfg.at(name)))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    else:
        yield name, value


def _movable_paths(cfg: Config) -> Iterator[str]:
    """A host's libraries may be elsewhere, and so may the data, whose fingerprint tells whether it is the same."""
    for number, choice in enumerate(cfg.HOOKS):
        if choice.NAME == "native_call":
            yield f"HOOKS.{number}.ARGS.library"
    for split in ("TRAIN", "TEST"):
        for number, choice in enumerate(cfg.DATASETS[split]):
            for name in path_arguments(Component(DATASETS, choice)):
                yield f"DATASETS.{split}.{number}.ARGS.{name}"
