"""Comparing a config and its data with a saved run's, to decide whether it may continue that run."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from framework.checkpoint.plugin_source import changed_files
from framework.checkpoint.record import BEST_WEIGHTS, FINAL_WEIGHTS, PLUGIN_SOURCE, RunRecord
from framework.checkpoint.store import CheckpointStore
from framework.config.declared import imported_keys
from framework.config.derived import checkpoint_dir, output_dir, scaled, training_datasets
from framework.config.keys import Key
from framework.config.node import Config, stored_cfg
from framework.config.open_keys import keep_as_saved, open_keys, repeat_statistics
from framework.config.values import plain
from framework.credentials.masking import MASK, restore_masked
from framework.data.datasets.location import datasets_in, path_arguments
from framework.errors import UserError, some_of
from framework.registry import HOOK_LISTS, LR_SCHEDULERS
from framework.registry.component import Component
from framework.registry.recorded_config import given_values, recorded_config
from framework.runtime.log import logger

_ABSENT = "(not set)"


def continue_config(cfg: Config, saved: RunRecord | None, first_world_size: int) -> Config:
    """Returns `cfg` scaled as at the run's first start. It refuses any change that would alter what is learnt."""
    cfg = scaled(cfg, first_world_size)
    if saved is None:
        return cfg
    if changes := list_changes(cfg, saved.config, saved.optional_hooks):
        own = f"To continue it with its own settings, give --config {output_dir(cfg) / 'config.yaml'}"
        raise UserError("\n".join([f"{output_dir(cfg)} holds a run with other settings:", *changes, own, advice(cfg)]))
    for warning in restore_masked(saved.config, given_values(cfg))[1]:
        logger.warning(warning)
    cfg = cfg.clone()
    keep_as_saved(cfg, saved.config)
    return cfg


def refuse_other_run(cfg: Config, remote: RunRecord | None, local: RunRecord | None) -> None:
    """Refuses a CHECKPOINT.REMOTE whose record, `remote`, is of another run."""
    if remote is None:
        return
    changes = list_changes(scaled(cfg, remote.first_world_size), remote.config, local.optional_hooks if local else ())
    if local and (local.format < 3) == (remote.format < 3) and local.data != remote.data:
        changes.append("  its images, labels or classes differ")
    if changes:
        heading = f"{cfg.CHECKPOINT.REMOTE} holds another run:"
        raise UserError("\n".join([heading, *changes, "Give each run a CHECKPOINT.REMOTE of its own."]))


def list_changes(cfg: Config, saved: dict[str, Any], optional_hooks: Collection[str] = ()) -> list[str]:
    """Returns a line for each setting that bears on what is learnt, and that differs from the saved config's.

    `optional_hooks` did not affect the saved run's training. Their plugins may no longer be there to say so.
    """
    left_open = open_keys(cfg)
    saved, _ = restore_masked(saved, given_values(cfg))  # only by what is given, and never by a default
    # An argument that the run has not recorded counts as being at today's default.
    earlier, cfg = (stored_cfg(recorded_config(each)) for each in (stored_cfg(saved), cfg))
    repeat_statistics(cfg, len(earlier.INPUT.BAND_RANGES or ()))
    for key, registry in HOOK_LISTS.items():
        listed = {choice.NAME for each in (earlier, cfg) for choice in each[key]}
        entries = {name: registry.entry(name) for name in listed if name in registry}
        optional = {name for name, entry in entries.items() if not entry.options["affects_training"]}
        optional |= set(optional_hooks) - entries.keys()
        for each in (earlier, cfg):
            each[key] = [plain(choice) for choice in each[key] if choice.NAME not in optional]
    old, new = dict(_settings(earlier)), dict(_settings(cfg))
    schedule = Component(LR_SCHEDULERS, cfg.SOLVER.LR_SCHEDULER)
    if schedule.takes("optimizer") and schedule.takes("max_iters"):
        # Its saved state would bring the old length back.
        for key in ("SOLVER.MAX_EPOCHS", "SOLVER.MAX_ITER"):
            label = f"{key}, which {schedule} has built in,"
            old[label], new[label] = earlier.at(key), cfg.at(key)
    movable = (*_movable_paths(cfg), *left_open)
    return [
        f"  {key} was {old.get(key, _ABSENT)!r}, and is now {new.get(key, _ABSENT)!r}"
        + (f". It was saved masked: add {key} VALUE" if old.get(key) == MASK else "")
        for key in old | new
        if old.get(key, _ABSENT) != new.get(key, _ABSENT) and key not in movable
    ]


def refuse_changed_data(saved: RunRecord, fingerprint: str, cfg: Config, rereadings: Sequence[tuple[str, int]]) -> None:
    """Refuses data with another fingerprint. `rereadings` are repairs, each with the first format that made it."""
    if saved.data == fingerprint:
        return
    training = "DATASETS.TRAIN or DATASETS.STREAMS" if cfg.DATASETS.STREAMS else "DATASETS.TRAIN"
    names = [training, *(f"DATASETS.TEST.{number}" for number in range(len(cfg.DATASETS.TEST)))]
    pairs = zip(names, saved.data.split(" "), fingerprint.split(" "), strict=False)
    changed = " and ".join(name for name, old, new in pairs if old != new) or "DATASETS"
    problem = f"{output_dir(cfg)} holds a run on other data: the images, labels or classes of {changed} differ."
    if repairs := "".join(f"\n  {text}" for text, since in dict(rereadings).items() if saved.format < since):
        raise UserError(f"{problem} Its labels were read without these repairs:{repairs}\n{advice(cfg)}")
    raise UserError(f"{problem} {advice(cfg)}")


def refuse_changed_plugins(before: dict[str, str], now: dict[str, str], cfg: Config) -> None:
    """Refuses to call a run finished that other code has trained."""
    if changed := changed_files(before, now):
        raise UserError(
            f"{output_dir(cfg)} holds a finished run, but its plugins have changed since: {some_of(changed)}. "
            f"Those that it was trained with are in {output_dir(cfg) / PLUGIN_SOURCE}. {advice(cfg)}"
        )


def is_over(saved: RunRecord | None, cfg: Config) -> bool:
    """Tells whether the run is finished, and `cfg` does not lengthen it."""
    if not (saved and saved.is_finished):
        return False
    old, new = stored_cfg(saved.config).SOLVER, cfg.SOLVER
    return 0 < new.MAX_ITER <= old.MAX_ITER or (new.MAX_ITER == old.MAX_ITER == 0 and new.MAX_EPOCHS <= old.MAX_EPOCHS)


def advice(cfg: Config) -> str:
    """Returns the sentences that tell how to start a new run instead."""
    files = filter(Path.exists, (output_dir(cfg) / name for name in (BEST_WEIGHTS, FINAL_WEIGHTS)))
    weights = [*files, *CheckpointStore(checkpoint_dir(cfg)).paths().values()]
    keys = " and ".join(["OUTPUT_DIR", *(f"CHECKPOINT.{key}" for key in ("DIR", "REMOTE") if cfg.CHECKPOINT[key])])
    tuning = f" To start from that run's weights, also give MODEL.WEIGHTS {weights[-1]}" if weights else ""
    return f"To start afresh, give another {keys}.{tuning}"


def _settings(cfg: Config) -> Iterator[tuple[str, Any]]:
    """Yields every value that bears on what is learnt, by its dotted key."""
    for name, key in imported_keys().items():
        if not (isinstance(key, Key) and key.free):
            yield from _flatten(name, plain(cfg.at(name)))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    else:
        yield name, value


def _movable_paths(cfg: Config) -> Iterator[str]:
    """Yields the keys of the data's paths. The data may move, since its fingerprint tells whether it is the same."""
    for dataset in datasets_in([*training_datasets(cfg), *cfg.DATASETS.TEST]):
        yield from map(dataset.choice.ARGS.key_of, path_arguments(dataset))
