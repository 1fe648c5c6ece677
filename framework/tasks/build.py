"""Building the task that a config's model is registered for. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from framework.config.node import Config, make_choice
from framework.errors import UserError, suggest
from framework.registry import BACKBONES, MODELS, TASKS, TRANSFORMS, Registry
from framework.registry.component import Component
from framework.registry.recorded_config import parts_at
from framework.tasks.vocabulary import Vocabulary

if TYPE_CHECKING:
    from framework.tasks.task import Task


def build_task(cfg: Config, vocabulary: Vocabulary | None = None) -> Task:
    """Returns the task of the config's model. `vocabulary` is the model's, once the data or the weights give it."""
    from framework.tasks.task import Task

    model = Component(MODELS, cfg.MODEL)
    if (name := model.entry.options["task"]) not in TASKS:
        raise UserError(
            f"{cfg.MODEL.where('NAME')}: {model} is for the task {name!r}, which is not registered. "
            f"{suggest(str(name), TASKS.names())} One of your own needs its file in PLUGINS."
        )
    task = Component(TASKS, make_choice(name, "the task")).build(cfg, model_options=model.entry.options)
    if not isinstance(task, Task):
        raise UserError(f"The task {name!r} has to be a subclass of framework.Task.")
    task.name, task.vocabulary = name, vocabulary or Vocabulary()
    task.check_model(str(model), model.entry.target, model.signature.parts.values())
    return task


def needed_to_predict(cfg: Config) -> Iterator[tuple[Registry, str]]:
    """Yields the components that a prediction uses. The model comes first, and has to be registered for the rest."""
    yield MODELS, cfg.MODEL.NAME
    model = Component(MODELS, cfg.MODEL)
    yield TASKS, model.entry.options["task"]
    yield from ((each.registry, each.entry.name) for each in list(model.walk())[1:])
    if model.takes("backbone") and "backbone" not in model.args:
        yield BACKBONES, cfg.MODEL.BACKBONE.NAME
    for key in model.signature.parts.values():
        yield from ((registry, choice.NAME) for registry, choice in parts_at(cfg, key))
    yield from ((TRANSFORMS, choice.NAME) for choice in cfg.INPUT.TEST_TRANSFORMS)


def has_steady_shapes(cfg: Config) -> bool:
    """Tells whether the training steps convolve the same few shapes again and again."""
    sizes = [Component(TRANSFORMS, choice).entry.options["output_size"] for choice in cfg.INPUT.TRAIN_TRANSFORMS]
    last = next((size for size in reversed(sizes) if size != "same"), None)
    task = build_task(cfg)
    return task.has_static_shapes or task.has_steady_shapes(last == "fixed")
