"""Whether a config may continue the run in its OUTPUT_DIR."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.components import Component
from framework.config.derived import output_dir, scaled
from framework.config.keys import Key, flat_keys
from framework.config.node import Config, stored_cfg
from framework.config.values import plain
from framework.data.location import path_arguments
from framework.errors import UserError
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


def saved_record(folder: Path) -> RunRecord | None:
    """The record of the run in `folder`, or None if none has been saved there."""
    checkpoint = CheckpointStore(folder).load_newest(mmap=True)
    if checkpoint is not None:
        training = checkpoint["training"]
        return RunRecord(
            checkpoint["config"], training["first_world_size"], stored_vocabulary(checkpoint), training["data"]
        )
    if (folder / FINAL_WEIGHTS).exists():
        raise UserError(f"{folder} holds a finished run's weights, but no checkpoint to resume. {_advice(folder)}")
    return None


def continued_config(cfg: Config, saved: RunRecord | None, world_size: int) -> Config:
    """`cfg` scaled as at the run's first start. A change that would alter what is learnt is refused."""
    if saved is None:
        return scaled(cfg, world_size)
    cfg = scaled(cfg, saved.first_world_size)
    earlier = stored_cfg(saved.config)
    old, new = dict(_settings(earlier)), dict(_settings(cfg))
    schedule = Component(LR_SCHEDULERS, cfg.SOLVER.LR_SCHEDULER)
    if schedule.takes("optimizer") and schedule.takes("max_iters"):
        # Its saved state would bring the old length back.
        for key in ("SOLVER.MAX_EPOCHS", "SOLVER.MAX_ITER"):
            label = f"{key}, which {schedule} has built in,"
            old[label], new[label] = earlier.at(key), cfg.at(key)
    movable = tuple(_data_paths(cfg))
    changes = [
        f"  {key} was {old.get(key, _ABSENT)!r}, and is now {new.get(key, _ABSENT)!r}"
        for key in old | new
        if old.get(key, _ABSENT) != new.get(key, _ABSENT) and key not in movable
    ]
    if changes:
        folder = output_dir(cfg)
        raise UserError("\n".join([f"{folder} holds a run with other settings:", *changes, _advice(folder)]))
    return cfg


def refuse_changed_data(saved: RunRecord, fingerprint: str, folder: Path) -> None:
    if saved.data != fingerprint:
        raise UserError(
            f"{folder} holds a run on other data: the images, labels or classes of its datasets differ. "
            + _advice(folder)
        )


def _advice(folder: Path) -> str:
    weights = (CheckpointStore(folder).paths() or [folder / FINAL_WEIGHTS])[-1]
    return (
        f"To start afresh, give another OUTPUT_DIR. To start from that run's weights, also give MODEL.WEIGHTS {weights}"
    )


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


def _data_paths(cfg: Config) -> Iterator[str]:
    """Data may move. Its fingerprint tells whether it is still the same."""
    for split in ("TRAIN", "TEST"):
        for number, choice in enumerate(cfg.DATASETS[split]):
            for name in path_arguments(Component(DATASETS, choice)):
                yield f"DATASETS.{split}.{number}.ARGS.{name}"
