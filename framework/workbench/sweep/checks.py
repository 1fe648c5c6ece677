"""Checks a sweep's configs and their data, before any run starts."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.plugin_source import digests, read_plugins
from framework.checkpoint.provenance import digest_inputs
from framework.checkpoint.provenance_file import Digests
from framework.checkpoint.record import RunRecord
from framework.checkpoint.resume import record_in, saved_config
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import checkpoint_dir
from framework.config.node import Config
from framework.distributed.device import choose_device
from framework.errors import UserError
from framework.registry import HOOK_LISTS
from framework.registry.recorded_config import recorded_config
from framework.resolve import resolve_config
from framework.run import Run
from framework.runtime import log
from framework.weights.sources import is_local

# No dataset depends on these.
_NOT_OF_DATA = ("SOLVER", "HOOKS", "DEFAULT_HOOKS", "CHECKPOINT", "OUTPUT_DIR", "LOG_INTERVAL")


@dataclass(frozen=True)
class Checked:
    """Describes a config that has passed.

    Attributes:
        resolved, recorded: the config with its components checked, and as a run would record it.
        data: its datasets' fingerprints.
        digests: of its data's content and of its other inputs, by key.
        plugins: the digest of each of its plugins' files.
        takes_any_gpu: it runs on a GPU, and does not say on which.
    """

    resolved: Config
    recorded: dict[str, Any]
    data: str
    digests: Digests
    plugins: dict[str, str]
    takes_any_gpu: bool


class Checker:
    """Checks configs. It reads each dataset once, which also fills the caches that the runs will share."""

    def __init__(self) -> None:
        self._records: dict[str, RunRecord] = {}

    def check(self, cfg: Config) -> Checked:
        cfg = cfg.thawed()
        cfg.DATASETS.FOLD = 0
        cfg.SEED = 0  # so that other seeds are of the same setting, even if a dataset is given the seed
        with log.muted():  # each run says all this in its own log
            cfg = resolve_config(cfg)
            takes_any_gpu = choose_device(cfg).type == "cuda" and ":" not in cfg.MODEL.DEVICE
            if not cfg.DATASETS.TRAIN:
                raise UserError("DATASETS.TRAIN is empty, so there is nothing to train on.")
            if (file := cfg.MODEL.BACKBONE.WEIGHTS) and is_local(file) and not os.path.exists(file):
                raise UserError(f"{cfg.MODEL.BACKBONE.where('WEIGHTS')}: there is no file {file}.")
            recorded = json.loads(json.dumps(recorded_config(cfg)))  # as it is read back from the sweep's record
            # Every fold is checked. The first one's digests cover all the data, and so stand for the setting.
            first, *_ = [self._record_of(cfg, fold) for fold in range(max(cfg.DATASETS.FOLDS, 1))]
        data, of_data = first.data, first.provenance
        hooks = [registry.entry(each.NAME) for name, registry in HOOK_LISTS.items() for each in cfg[name]]
        of_inputs = digest_inputs(cfg, recorded, [hook.name for hook in hooks if not hook.options["affects_training"]])
        of_inputs["DATASETS.TRAIN"] = of_data.training["content"]
        of_inputs["DATASETS.TEST"] = " ".join(each["content"] for each in of_data.test_sets.values())
        return Checked(cfg, recorded, data, of_inputs, digests(read_plugins(cfg.PLUGINS)), takes_any_gpu)

    def _record_of(self, cfg: Config, fold: int) -> RunRecord:
        cfg = cfg.thawed()
        cfg.DATASETS.FOLD = fold
        key = ascii({name: value for name, value in cfg.to_dict().items() if name not in _NOT_OF_DATA})
        if key not in self._records:
            cfg.freeze()
            self._records[key] = _read_data(cfg, None)
        return self._records[key]


def has_data_of(run: Path, checked: Checked) -> bool:
    """Tells whether an earlier release's run could resume on this data, of which it may hold out other images."""
    with suppress(UserError), log.muted():
        own = saved_config(run)
        saved = own and record_in(CheckpointStore(checkpoint_dir(own)).load_newest(only_header=True))
        if saved:
            cfg = checked.resolved.thawed()
            cfg.SEED = saved.config["SEED"]
            _read_data(cfg, saved)
            return True
    return False


def _read_data(cfg: Config, saved: RunRecord | None) -> RunRecord:
    record, validator = Run(cfg.clone(), saved, 1).prepare_hooks(None)
    if validator:
        validator.close()
    return record
