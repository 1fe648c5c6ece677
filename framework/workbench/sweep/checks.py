"""Checks a sweep's configs and their data, before any run starts."""

import json
import os
from dataclasses import dataclass
from typing import Any

from framework.checkpoint.plugin_source import digests, read_plugins
from framework.config.node import Config
from framework.distributed.device import choose_device
from framework.errors import UserError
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
        plugins: the digest of each of its plugins' files.
        takes_any_gpu: it runs on a GPU, and does not say on which.
    """

    resolved: Config
    recorded: dict[str, Any]
    data: str
    plugins: dict[str, str]
    takes_any_gpu: bool


class Checker:
    """Checks configs. It reads each dataset once, which also fills the caches that the runs will share."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, str] = {}

    def check(self, cfg: Config) -> Checked:
        cfg = cfg.thawed()
        cfg.SEED = 0  # so that other seeds are of the same setting, even if a dataset is given the seed
        with log.muted():  # each run says all this in its own log
            cfg = resolve_config(cfg)
            takes_any_gpu = choose_device(cfg).type == "cuda" and ":" not in cfg.MODEL.DEVICE
            if not cfg.DATASETS.TRAIN:
                raise UserError("DATASETS.TRAIN is empty, so there is nothing to train on.")
            if (file := cfg.MODEL.BACKBONE.WEIGHTS) and is_local(file) and not os.path.exists(file):
                raise UserError(f"{cfg.MODEL.BACKBONE.where('WEIGHTS')}: there is no file {file}.")
            recorded = json.loads(json.dumps(recorded_config(cfg)))  # as it is read back from the sweep's record
            key = ascii({name: value for name, value in cfg.to_dict().items() if name not in _NOT_OF_DATA})
            if key not in self._fingerprints:
                record, validator = Run(cfg.clone(), None, 1).prepare_hooks(None)
                self._fingerprints[key] = record.data
                if validator:
                    validator.close()
        return Checked(cfg, recorded, self._fingerprints[key], digests(read_plugins(cfg.PLUGINS)), takes_any_gpu)
