"""Finds the pixel mean and standard deviation that pretrained weights were trained with."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.node import Config, get_cfg
from framework.config.open_keys import FOUND, is_open
from framework.errors import UserError
from framework.registry import BACKBONES, MODELS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.weights.sources import is_local
from framework.weights.starting import StartingWeights
from framework.weights.weight_file import Weights

Statistics = tuple[list[float], list[float]]  # the mean and the deviation, on the scale of 0 to 255

_KEYS = ("PIXEL_MEAN", "PIXEL_STD")
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")  # timm's, and transformers'


def adopt_pixel_statistics(cfg: Config, starting: StartingWeights | None = None) -> None:
    """Sets MODEL.PIXEL_MEAN and MODEL.PIXEL_STD to the starting weights' own, in place, unless the config sets one."""
    if not all(is_open(cfg, f"MODEL.{name}") for name in _KEYS):
        return
    imagenet = get_cfg().MODEL.PIXEL_MEAN, get_cfg().MODEL.PIXEL_STD
    found = _find_statistics(cfg, starting or StartingWeights(cfg)) or imagenet
    for name, values in zip(_KEYS, found, strict=True):
        cfg.MODEL.settle(name, values, FOUND)
    if found != imagenet:
        logger.info(f"MODEL.PIXEL_MEAN is {found[0]} and MODEL.PIXEL_STD {found[1]}, as the weights were trained.")


def _find_statistics(cfg: Config, starting: StartingWeights) -> Statistics | None:
    backbone, model = cfg.MODEL.BACKBONE, Component(MODELS, cfg.MODEL)
    if (declare := model.entry.options["pixel_statistics"]) and not (starting.model and starting.model.config):
        return declare(model.args)
    if cfg.MODEL.WEIGHTS:
        return _read_statistics(cfg.MODEL.WEIGHTS, "MODEL.WEIGHTS", lambda: starting.model)
    if not model.takes("backbone") or "backbone" in model.args:
        return None
    component = Component(BACKBONES, backbone)
    declare = component.entry.options["pixel_statistics"]
    if declare and (declared := declare(component.args, backbone.WEIGHTS)):
        return list(declared[0]), list(declared[1])
    if not backbone.WEIGHTS:
        return None
    return _read_statistics(backbone.WEIGHTS, "MODEL.BACKBONE.WEIGHTS", lambda: starting.backbone)


def _read_statistics(source: str, key: str, read: Callable[[], Weights | None]) -> Statistics | None:
    may_have_config = source.endswith(".pth") or not source.startswith(("hf://", "torchvision://"))
    if may_have_config and (weights := read()):
        if config := weights.config:
            return list(config["MODEL"]["PIXEL_MEAN"]), list(config["MODEL"]["PIXEL_STD"])
        if weights.library == "detectron2":  # its default, which the zoo's ResNets have
            return list(get_cfg().MODEL.PIXEL_MEAN), [1.0, 1.0, 1.0]
    for file in _description_files(source):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            content = json.loads(file.read_bytes())
            if found := parse_statistics(content.get("pretrained_cfg", content)):
                return found
    if not source.startswith("torchvision://"):
        logger.info(f"No pixel statistics were found for {key}, so MODEL.PIXEL_MEAN and PIXEL_STD are ImageNet's.")
    return None


def _description_files(source: str) -> Iterator[Path]:
    """Yields the files that may describe the weights, in their repository or in a copy of it."""
    for name in _DESCRIPTIONS:
        if is_local(source):
            yield Path(os.path.expanduser(source)).with_name(name)
        elif source.startswith("hf://"):
            from framework.weights import hub

            with suppress(UserError):
                yield hub.download("/".join([*source.split("/")[2:4], name]))


def parse_statistics(described: dict[str, Any]) -> Statistics | None:
    """Returns the statistics in a timm or transformers config, scaled to 0 to 255, or None if it has none."""
    mean, std = (described.get(name) or described.get(f"image_{name}") for name in ("mean", "std"))
    if not (mean and std and len(mean) == len(std) == 3 and 0 < min(std) <= max(std) <= 1):
        return None
    return [round(255 * each, 4) for each in mean], [round(255 * each, 4) for each in std]
