"""Loads a trained model from its weight file alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.config.node import Config, stored_cfg
from framework.config.opt_level import precision_name
from framework.config.sources import locate_plugin
from framework.distributed.environment import placement
from framework.errors import UserError, some_of
from framework.io.credentials import note_secrets
from framework.modeling.build import build_trained_model
from framework.registry import DATASETS
from framework.registry.plugins import import_plugins
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state
from framework.tasks.build import build_task, needed_to_predict
from framework.tasks.task import Task
from framework.weights.weight_file import Weights, read_weights

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    """Holds a model, on its device and in evaluation mode, with its task and its run's config for one process."""

    cfg: Config
    model: nn.Module
    task: Task


def load_trained(
    source: PathName, plugins: Sequence[PathName] | PathName = (), device: str = "auto", overrides: Sequence[Any] = ()
) -> Trained:
    """Builds the model of a weight file. It imports `plugins`, and never the PLUGINS that the file itself names."""
    weights = read_weights(os.fspath(source))
    if weights.config is None:
        raise UserError(
            f"{weights.source} holds tensors alone, which do not say what model they are for. Give a file that a run "
            "wrote, such as model_final.pth. To make one from these, train with them as MODEL.WEIGHTS."
        )
    cfg = stored_cfg(weights.config)
    cfg.merge_from_list(overrides)
    note_secrets(cfg)
    named = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    if device.startswith("cuda") and placement().local_world_size > 1:
        device = "cuda"  # this process's own
    with preserve_random_state():
        import_plugins(locate_plugin(os.fspath(plugin)) for plugin in named)
        _require_plugins(cfg, weights)
        _warn_of_own_dataset(cfg)
        # A half type that suited the training machine may be far slower on this one.
        cfg.SOLVER.PRECISION, cfg.OPT_LEVEL = "fp32" if precision_name(cfg) == "fp32" else "auto", None
        cfg.PLUGINS, cfg.DISTRIBUTED.STRATEGY, cfg.MODEL.DEVICE = [], "ddp", device
        cfg.MODEL.SYNC_BN = cfg.MODEL.ACTIVATION_CHECKPOINTING = cfg.MODEL.COMPILE = False
        cfg.freeze()
        model = build_trained_model(cfg, weights.vocabulary, weights).eval()
        return Trained(cfg, model, build_task(cfg, weights.vocabulary))


def _require_plugins(cfg: Config, weights: Weights) -> None:
    """Refuses weights whose plugin is not imported, even where a built-in component has the same name."""
    for registry, name in needed_to_predict(cfg):
        was_plugin = [registry.kind, name] in weights.from_plugins
        if name not in registry or (was_plugin and not registry.is_from_plugin(name)):
            files = f" Its run had the PLUGINS {some_of(cfg.PLUGINS)}." if cfg.PLUGINS else ""
            raise UserError(
                f"{weights.source} needs the {registry.kind} {name!r} of a plugin, and a weight file never imports "
                f"code by itself. Name the plugin's file with --plugins or, in Python, `plugins`.{files}"
            )


def _warn_of_own_dataset(cfg: Config) -> None:
    name = next((choice.NAME for choice in (*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN)), None)
    if name and (name not in DATASETS or DATASETS.is_from_plugin(name)):
        logger.warning(
            f"The run's images came from {name!r}, a plugin's dataset. If that resized or normalised them itself, and "
            "not by INPUT.TEST_TRANSFORMS, that is not repeated here, and the predictions will be off."
        )
