"""The pixel statistics that pretrained weights were trained with."""

import importlib.util
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.node import Config, get_cfg
from framework.config.open_keys import FOUND, is_open
from framework.errors import UserError
from framework.registry import MODELS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.weights import hub
from framework.weights.sources import is_local
from framework.weights.weight_file import read_weights

Statistics = tuple[list[float], list[float]]  # the mean and the deviation, on the scale of 0 to 255

_KEYS = ("PIXEL_MEAN", "PIXEL_STD")
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")  # timm's, and transformers'


def adopt_pixel_statistics(cfg: Config) -> None:
    """Sets MODEL.PIXEL_MEAN and MODEL.PIXEL_STD to the starting weights' own, in place, unless the config sets one."""
    if not all(is_open(cfg, f"MODEL.{name}") for name in _KEYS):
        return
    usual = get_cfg().MODEL.PIXEL_MEAN, get_cfg().MODEL.PIXEL_STD
    found = _of_starting_weights(cfg) or usual
    for name, values in zip(_KEYS, found, strict=True):
        cfg.MODEL.settle(name, values, FOUND)
    if found != usual:
        logger.info(f"MODEL.PIXEL_MEAN is {found[0]} and MODEL.PIXEL_STD {found[1]}, as the weights were trained.")


def _of_starting_weights(cfg: Config) -> Statistics | None:
    backbone, model = cfg.MODEL.BACKBONE, Component(MODELS, cfg.MODEL)
    if cfg.MODEL.WEIGHTS:
        return _of_file(cfg.MODEL.WEIGHTS, "MODEL.WEIGHTS")
    if not model.takes("backbone") or "backbone" in model.args:
        return None
    if not backbone.WEIGHTS:
        is_pretrained = backbone.NAME == "timm" and backbone.ARGS.get("pretrained")
        return _known_to_timm(backbone.ARGS.get("name", "")) if is_pretrained else None
    is_timms = backbone.NAME == "timm" and backbone.WEIGHTS.startswith("hf://timm/")
    known = _known_to_timm(backbone.WEIGHTS.split("/")[3].partition("@")[0]) if is_timms else None
    return known or _of_file(backbone.WEIGHTS, "MODEL.BACKBONE.WEIGHTS")


def _of_file(source: str, key: str) -> Statistics | None:
    may_be_a_runs = source.endswith(".pth") or not source.startswith(("hf://", "torchvision://"))
    if may_be_a_runs and (config := read_weights(source, key).config):
        return list(config["MODEL"]["PIXEL_MEAN"]), list(config["MODEL"]["PIXEL_STD"])
    for file in _descriptions(source):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            content = json.loads(file.read_bytes())
            if found := _scaled(content.get("pretrained_cfg", content)):
                return found
    if not source.startswith("torchvision://"):
        logger.info(f"No pixel statistics were found for {key}, so MODEL.PIXEL_MEAN and PIXEL_STD are ImageNet's.")
    return None


def _descriptions(source: str) -> Iterator[Path]:
    """Yields the files that may describe the weights, in their repository or in a copy of it."""
    for name in _DESCRIPTIONS:
        if is_local(source):
            yield Path(os.path.expanduser(source)).with_name(name)
        elif source.startswith("hf://"):
            with suppress(UserError):
                yield hub.download("/".join([*source.split("/")[2:4], name]))


def _known_to_timm(name: str) -> Statistics | None:
    if not importlib.util.find_spec("timm"):
        return None
    import timm

    with suppress(RuntimeError):  # a name that it does not know
        if known := timm.get_pretrained_cfg(name):
            return _scaled(known.to_dict())
    return None


def _scaled(described: dict[str, Any]) -> Statistics | None:
    mean, std = (described.get(name) or described.get(f"image_{name}") for name in ("mean", "std"))
    if not (mean and std and len(mean) == len(std) == 3 and 0 < min(std) <= max(std) <= 1):
        return None
    return [round(255 * each, 4) for each in mean], [round(255 * each, 4) for each in std]
