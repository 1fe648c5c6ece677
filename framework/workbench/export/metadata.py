"""What an ONNX file says of itself, so that it can be used without Visionrig."""

import json
from inspect import Parameter
from typing import Any

from framework.annotations.tones import GREY
from framework.config.node import Config
from framework.config.values import plain
from framework.data.images.pixel_range import tones_of
from framework.io.credentials import mask_paths, mask_secrets
from framework.registry import TRANSFORMS
from framework.registry.component import Component
from framework.version import __version__
from framework.workbench.export.network import Network
from framework.workbench.trained import Trained

FORMAT = 1


def metadata(trained: Trained, network: Network) -> dict[str, str]:
    """Every value is JSON."""
    cfg = trained.cfg
    values = {
        "format": FORMAT,
        "visionrig": __version__,
        "task": "detection" if network.detects else "classification",
        "model": cfg.MODEL.NAME,
        "classes": trained.vocabulary.classes,
        "keypoints": trained.vocabulary.keypoints,
        "test_transforms": [_described(cfg, choice) for choice in cfg.INPUT.TEST_TRANSFORMS],
        "pixel_range": list(tones_of(cfg).deep_range or (0, 65535)),
        "background": GREY if tones_of(cfg).on_grey else None,
        "normalises": network.normalises,
        "score_threshold": network.threshold,
    }
    return {key: json.dumps(value) for key, value in values.items()}


def _described(cfg: Config, choice: Config) -> dict[str, Any]:
    """With every argument that it ran with: its defaults, the sizes from INPUT, and its ARGS."""
    component = Component(TRANSFORMS, choice)
    defaults = {
        name: parameter.default
        for name, parameter in component.signature.parameters.items()
        if parameter.default is not Parameter.empty and isinstance(parameter.default, bool | int | float | str)
    }
    sizes = {
        "input_size": [cfg.INPUT.SIZE[0], cfg.INPUT.SIZE[-1]],
        "short_sides": [cfg.INPUT.MIN_SIZE_TEST],
        "longest_side": cfg.INPUT.MAX_SIZE_TEST,
    }
    supplied = {name: value for name, value in sizes.items() if component.takes(name)}
    return {"name": choice.NAME, "args": mask_paths(defaults | mask_secrets(plain(supplied | component.args)))}
