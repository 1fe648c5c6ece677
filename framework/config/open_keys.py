"""Handles the "open" keys, which a run derives from its data, weights or machine unless the config sets them."""

from collections.abc import Mapping
from typing import Any

from framework.config.declared import find_key
from framework.config.node import Config, stored_cfg

_OF_CORE = (
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "INPUT.PIXEL_RANGE",
    "INPUT.BAND_RANGES",
    "INPUT.TRANSPARENCY",
    "MODEL.CPU_KERNELS",
)
# The origin recorded for an open key that this run derived, and for one restored on resume.
FOUND, RESUMED = "as found for the run", "as the run has had it"


def can_be_open(key: str) -> bool:
    """Tells whether a run derives the key's value unless the config sets it."""
    return key in _OF_CORE or getattr(find_key(key), "is_open", False)


def open_keys(cfg: Config) -> list[str]:
    """Returns the open keys that the user has left unset: the core's, and those of the plugins that `cfg` lists."""
    return [key for key in (*_OF_CORE, *filter(can_be_open, cfg.plugin_keys())) if is_open(cfg, key)]


def is_open(cfg: Config, key: str) -> bool:
    """Returns whether the user has left an open key unset."""
    section, _, name = key.rpartition(".")
    return cfg.at(key) is None or cfg.at(section).file_of(name) in (None, FOUND, RESUMED)


def settle(cfg: Config, key: str, value: Any, origin: str) -> None:
    """Sets an open key, even in a frozen config."""
    section, _, name = key.rpartition(".")
    cfg.at(section).settle(name, value, origin)


def keep_as_saved(cfg: Config, saved: Mapping[str, Any]) -> None:
    """Sets the open keys, in place, to their values in `saved`, the config of the run that is being resumed."""
    earlier = stored_cfg(saved)
    for key in open_keys(cfg):
        settle(cfg, key, earlier.at(key), RESUMED)


def repeat_statistics(cfg: Config, bands: int) -> None:
    """Gives each of that many bands a pixel mean and deviation, in place, by repeating those of grey or of colours."""
    for name in ("PIXEL_MEAN", "PIXEL_STD"):
        if bands and len(values := cfg.MODEL[name]) in (1, 3):
            dict.__setitem__(cfg.MODEL, name, [values[band % len(values)] for band in range(bands)])  # keeps its origin
