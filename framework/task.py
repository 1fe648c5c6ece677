"""What a config's model does, as the data and the evaluation need to know it."""

from dataclasses import dataclass, field

from framework.components import Component
from framework.config.node import Config
from framework.registry import MODELS


@dataclass(frozen=True)
class Task:
    """A classifier has none of these."""

    detects: bool
    masks: bool
    keypoints: bool


@dataclass(frozen=True)
class Vocabulary:
    """What a model's outputs mean: the names of its classes, by label, and of its keypoints. Empty where unknown."""

    classes: list[str] = field(default_factory=list)
    keypoints: list[str] = field(default_factory=list)


def task_of(cfg: Config) -> Task:
    detects = Component(MODELS, cfg.MODEL).entry.options["task"] == "detection"
    return Task(
        detects,
        masks=detects and model_option(cfg, "masks", cfg.MODEL.MASK_ON),
        keypoints=detects and model_option(cfg, "keypoints", cfg.MODEL.KEYPOINT_ON),
    )


def model_option(cfg: Config, name: str, chosen: bool | None) -> bool:
    """`chosen` in the config, or else as the model is registered."""
    return bool(Component(MODELS, cfg.MODEL).entry.options[name] if chosen is None else chosen)
