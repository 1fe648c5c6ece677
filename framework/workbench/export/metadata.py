"""The metadata in an ONNX file, which lets it be used without Visionrig."""

import json
from inspect import Parameter
from typing import Any

from framework.annotations.tones import GREY
from framework.config.node import Config
from framework.config.values import plain
from framework.credentials.masking import mask_paths, mask_secrets
from framework.data.images.pixel_range import tones_of
from framework.exported.onnx_file import FORMAT
from framework.registry import TRANSFORMS
from framework.registry.component import Component
from framework.registry.recorded_config import recorded_config, secrets_of
from framework.version import __version__
from framework.weights.weight_file import weight_file_content
from framework.workbench.export.network import Network
from framework.workbench.trained import Trained


def make_metadata(trained: Trained, network: Network) -> dict[str, str]:
    """Returns the keys that docs/export.md lists, each with its value as JSON."""
    cfg = trained.cfg
    values = {
        "format": FORMAT,
        "visionrig": __version__,
        "task": trained.task.name,
        "model": cfg.MODEL.NAME,
        "classes": trained.task.vocabulary.classes,
        "keypoints": trained.task.vocabulary.keypoints,
        "object_fields": trained.task.vocabulary.stored_fields(),
        "test_transforms": [_describe_transform(cfg, choice) for choice in cfg.INPUT.TEST_TRANSFORMS],
        "pixel_range": list(tones_of(cfg).deep_range or (0, 65535)),
        "band_ranges": list(tones_of(cfg).band_ranges) or None,
        "background": GREY if tones_of(cfg).on_grey else None,
        "normalises": network.normalises,
        "score_threshold": network.threshold,
        "operating_point": dict(trained.operating_point),
        "batch": network.batch,
        "run": _describe_run(trained),
    }
    return {key: json.dumps(value, default=str) for key, value in values.items()}


def _describe_run(trained: Trained) -> dict[str, Any]:
    """Returns a weight file's content without its tensors, with which the file is predicted with and scored."""
    config = mask_paths(recorded_config(trained.cfg))
    details = {"operating_point": dict(trained.operating_point), "image_size": trained.image_size}
    return weight_file_content({}, config, trained.task.vocabulary, 0, trained.split, **details)


def _describe_transform(cfg: Config, choice: Config) -> dict[str, Any]:
    """Returns a transform's name and all its arguments: its defaults, the sizes from INPUT, and its ARGS."""
    component = Component(TRANSFORMS, choice)
    defaults = {
        name: parameter.default
        for name, parameter in component.signature.parameters.items()
        if parameter.default is not Parameter.empty and isinstance(parameter.default, bool | int | float | str)
    }
    sizes = {
        "input_size": [cfg.INPUT.SIZE[0], cfg.INPUT.SIZE[-1]],
        "factor": cfg.INPUT.SCALE,
        "short_sides": [cfg.INPUT.MIN_SIZE_TEST],
        "longest_side": cfg.INPUT.MAX_SIZE_TEST,
    }
    supplied = {
        name: value for name, value in sizes.items() if component.takes(name) and name in component.signature.supplied
    }
    declared = {key.removeprefix(choice.ARGS.key_of("")): each for key, each in secrets_of(TRANSFORMS, choice).items()}
    arguments = mask_secrets(defaults | plain(supplied | component.args), declared)
    return {"name": choice.NAME, "args": mask_paths(arguments)}
