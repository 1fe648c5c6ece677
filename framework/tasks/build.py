"""What a config's model does, as the data and the evaluation need to know it."""

from collections.abc import Iterator
from dataclasses import dataclass

from framework.config.node import Config
from framework.registry import BACKBONES, MODELS, PARTS, TRANSFORMS, Registry, maker_name
from framework.registry.component import Component


@dataclass(frozen=True)
class Task:
    """A classifier has none of these."""

    detects: bool
    masks: bool
    keypoints: bool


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


def needed_to_predict(cfg: Config) -> Iterator[tuple[Registry, str]]:
    """The components of the model and of its test transforms. The model comes first, and has to be registered."""
    yield MODELS, cfg.MODEL.NAME
    model = Component(MODELS, cfg.MODEL)
    if model.takes("backbone"):
        yield BACKBONES, cfg.MODEL.BACKBONE.NAME
    yield from ((registry, cfg.MODEL[key].NAME) for key, registry in PARTS.items() if model.takes(maker_name(key)))
    yield from ((TRANSFORMS, choice.NAME) for choice in cfg.INPUT.TEST_TRANSFORMS)


def has_steady_shapes(cfg: Config) -> bool:
    """Tells whether the training steps convolve the same few shapes again and again.

    A classifier's do. A detector's do only if its images end at one size, and it has no mask or keypoint head: those
    get another number of regions at every step.
    """
    task = task_of(cfg)
    sizes = [Component(TRANSFORMS, choice).entry.options["_size"] for choice in cfg.INPUT.TRAIN_TRANSFORMS]
    last = next((size for size in reversed(sizes) if size != "same"), None)
    return not task.detects or (last == "fixed" and not (task.masks or task.keypoints))
