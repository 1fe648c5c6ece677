"""Handles the "open" keys, which a run derives from its data, weights or machine unless the config sets them."""

from collections.abc import Mapping
from typing import Any

from framework.config.node import Config, stored_cfg

OPEN_KEYS = ("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "INPUT.PIXEL_RANGE", "INPUT.TRANSPARENCY", "MODEL.CPU_KERNELS")
# The origin recorded for an open key that this run derived, and for one restored on resume.
FOUND, RESUMED = "as found for the run", "as the run has had it"


def is_open(cfg: Config, key: str) -> bool:
    """Returns whether the user has left one of `OPEN_KEYS` unset."""
    section, name = key.split(".")
    return cfg[section][name] is None or cfg[section].file_of(name) in (None, FOUND, RESUMED)


def keep_as_saved(cfg: Config, saved: Mapping[str, Any]) -> None:
    """Sets the open keys, in place, to their values in `saved`, the config of the run that is being resumed."""
    earlier = stored_cfg(saved)
    for key in OPEN_KEYS:
        if is_open(cfg, key):
            section, name = key.split(".")
            cfg[section].settle(name, earlier.at(key), RESUMED)
