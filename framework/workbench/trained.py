"""Loads a trained model from its weight file alone, or with a recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from framework.annotations.trained_split import Split
from framework.config.node import Config, get_cfg, stored_cfg
from framework.config.opt_level import precision_name
from framework.config.plugins import import_plugins
from framework.config.sources import locate_plugin
from framework.credentials.masking import note_secrets
from framework.data.datasets.build import build_training_set
from framework.data.images.pixel_range import settle_range
from framework.distributed.environment import placement
from framework.errors import UserError, some_of
from framework.exported.model import ExportedModel, refuse_changes_to_graph
from framework.exported.onnx_file import is_onnx, read_onnx
from framework.modeling.build import build_starting_model, build_trained_model, needs_training_set
from framework.registry import DATASETS, MODELS
from framework.registry.recorded_config import declared_secrets
from framework.resolve import resolve_config
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state
from framework.tasks.build import build_task, needed_to_predict
from framework.tasks.task import Task
from framework.tasks.vocabulary import Vocabulary
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.starting import StartingWeights
from framework.weights.weight_file import Weights, read_weights

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    """Holds a model, on its device and in evaluation mode, with its task and its run's config for one process.

    `operating_point`, `image_size` and `split` are as in `Weights`.
    """

    cfg: Config
    model: nn.Module
    task: Task
    operating_point: Mapping[str, float] = field(default_factory=dict)
    image_size: tuple[int, int] | None = None
    split: Split = field(default_factory=Split)


def load_trained(
    source: PathName,
    plugins: Sequence[PathName] | PathName = (),
    device: str = "auto",
    overrides: Sequence[Any] = (),
    config: PathName | None = None,
    runtime: str | None = None,
) -> Trained:
    """Builds the model of a weight file, or of another library's checkpoint that a registered model recognises.

    `config` is a recipe or a config file, for weights that carry none. Its PLUGINS and `plugins` are imported, and
    never those that a weight file names. `runtime` is for a .onnx file.
    """
    source, cfg = os.fspath(source), get_cfg()
    named = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    with preserve_random_state():
        import_plugins(locate_plugin(os.fspath(plugin)) for plugin in named)
        if config is not None:
            cfg.merge_from_file(config)
            import_plugins(cfg.PLUGINS)
        if is_onnx(source):
            return _load_exported(source, device, overrides, runtime)
        if runtime:
            raise UserError(f"--runtime is for a .onnx file, which {source} is not. `visionrig export` writes one.")
        if classes := _recognise(source, cfg, has_recipe=config is not None):
            cfg.merge_from_list(overrides)
            adopt_pixel_statistics(cfg)
            cfg, vocabulary = _for_one_process(cfg, device), Vocabulary(classes)
            return Trained(cfg, build_starting_model(cfg, vocabulary).eval(), build_task(cfg, vocabulary))
        weights = read_weights(source)
        if weights.config is not None:
            if config is not None:
                logger.warning(f"{source} has its own config, so only the PLUGINS of {config} are used.")
            cfg, vocabulary = _own_config(weights, overrides), weights.vocabulary
        elif config is not None:
            vocabulary = _fit_recipe(cfg, weights, overrides)
        else:
            raise UserError(
                f"{source} holds tensors alone, which do not say what model they are for. Name their recipe with "
                "--config or, in Python, `config`. Or give a file that a run wrote, such as model_final.pth."
            )
        cfg = _for_one_process(cfg, device)
        model = build_trained_model(cfg, vocabulary, weights).eval()
        task = build_task(cfg, vocabulary)
        return Trained(cfg, model, task, weights.operating_point, weights.image_size, weights.split)


def _load_exported(source: str, device: str, overrides: Sequence[Any], runtime: str | None) -> Trained:
    if device not in ("auto", "cpu"):
        raise UserError(f"The runtime decides where {source} runs, so leave out the device {device!r}.")
    file = read_onnx(source)
    weights, cfg = file.weights, _own_config(file.weights, overrides)
    refuse_changes_to_graph(cfg, file)
    cfg = _for_one_process(cfg, "cpu")
    task = build_task(cfg, weights.vocabulary)
    model = ExportedModel(file, cfg, task, runtime)
    return Trained(cfg, model, task, weights.operating_point, weights.image_size, weights.split)


def _recognise(source: str, cfg: Config, has_recipe: bool) -> list[str] | None:
    """Asks the models whether they load `source` themselves. If one does, `cfg` gets its settings, in place.

    With a recipe, only its model is asked, and its other settings stay. It returns the checkpoint's classes.
    """
    # No built-in model recognises a single file, so none is imported to be asked about one.
    is_file = os.path.isfile(os.path.expanduser(source))
    for name, entry in (MODELS.imported() if is_file else MODELS.entries()).items():
        recognises = entry.options["recognises"]
        if recognises and (name == cfg.MODEL.NAME or not has_recipe) and (found := recognises(source)):
            settings, classes = found
            cfg.merge_from_list(["MODEL.NAME", name, "MODEL.WEIGHTS", ""])
            cfg.merge_from_other_cfg({"MODEL": settings["MODEL"]} if has_recipe else settings)
            return list(classes)
    return None


def _own_config(weights: Weights, overrides: Sequence[Any]) -> Config:
    cfg = stored_cfg(weights.config or {})
    cfg.merge_from_list(overrides)
    _require_plugins(cfg, weights)
    _warn_of_own_dataset(cfg)
    return cfg


def _fit_recipe(cfg: Config, weights: Weights, overrides: Sequence[Any]) -> Vocabulary:
    """Sets a recipe up for weights that have no config, in place, and returns the names of their outputs."""
    cfg.merge_from_list([word for setting in weights.settings.items() for word in setting])
    cfg.merge_from_list(overrides)
    import_plugins(cfg.PLUGINS)
    cfg.MODEL.WEIGHTS = weights.source
    adopt_pixel_statistics(cfg, StartingWeights(cfg, weights))
    if weights.vocabulary.classes or not (build_task(cfg).needs_classes or needs_training_set(cfg, False)):
        return weights.vocabulary
    try:
        dataset = build_training_set(resolve_config(cfg))
    except UserError as error:
        raise UserError(
            f"{weights.source} does not name its classes, so they are taken from the recipe's training set. Add "
            f"DATASETS.ROOT FOLDER, with the data that it was trained on. {error}"
        ) from None
    settle_range(cfg, dataset.indexes)
    logger.info(f"{weights.source} does not name its classes. The training set's are {some_of(dataset.classes)}.")
    return dataset.vocabulary


def _for_one_process(cfg: Config, device: str) -> Config:
    """Returns `cfg`, changed and frozen for predicting on this machine."""
    note_secrets(cfg.to_dict(), declared_secrets(cfg))
    if device.startswith("cuda") and placement().local_world_size > 1:
        device = "cuda"  # this process's own
    # A half type that suited the training machine may be far slower on this one.
    cfg.SOLVER.PRECISION, cfg.OPT_LEVEL = "fp32" if precision_name(cfg) == "fp32" else "auto", None
    cfg.PLUGINS, cfg.DISTRIBUTED.STRATEGY, cfg.MODEL.DEVICE = [], "ddp", device
    cfg.MODEL.SYNC_BN = cfg.MODEL.ACTIVATION_CHECKPOINTING = cfg.MODEL.COMPILE = False
    cfg.freeze()
    return cfg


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
