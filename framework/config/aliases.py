"""Maps the flags and environment variables of the scripts that the recipes replace to config keys."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from framework.errors import UserError


@dataclass(frozen=True)
class Alias:
    """A flag that sets `key`. `implies` has other keys that it sets, unless the command line sets them itself."""

    flag: str
    metavar: str
    key: str
    implies: Mapping[str, str] = field(default_factory=dict)
    convert: Callable[[str], str] = str


def _strip_suffix(file: str) -> str:
    """Returns the path without its suffix: `a/run.pth` and `a/run.pth.tar` both give `a/run`."""
    return os.path.splitext(file.removesuffix(".tar"))[0]


# The scripts' batch sizes are per process.
_PER_PROCESS = {"SOLVER.SCALE_WITH_WORLD_SIZE": "batch"}
_DEVICE_OF_PROCESSOR = {"cpu": "cpu", "gpu": "cuda"}

ALIASES = (
    Alias("--num_epochs", "N", "SOLVER.MAX_EPOCHS"),
    Alias("--coco_image_path", "DIR", "DATASETS.TRAIN.0.ARGS.images", _PER_PROCESS),
    Alias("--annotation_path", "FILE", "DATASETS.TRAIN.0.ARGS.annotations", _PER_PROCESS),
    Alias("--workers", "N", "DATALOADER.NUM_WORKERS"),
    Alias("--epochs", "N", "SOLVER.MAX_EPOCHS"),
    Alias("--batch-size", "N", "SOLVER.IMS_PER_BATCH", _PER_PROCESS),
    Alias("--learning-rate", "LR", "SOLVER.BASE_LR"),
    Alias("--momentum", "M", "SOLVER.OPTIMIZER.ARGS.momentum"),
    Alias("--weight-decay", "W", "SOLVER.WEIGHT_DECAY"),
    Alias("--print-freq", "N", "LOG_INTERVAL"),
    Alias("--model-file", "FILE", "CHECKPOINT.MODEL_FILE"),
    Alias("--checkpoint-file", "FILE", "CHECKPOINT.DIR", convert=_strip_suffix),
)


def alias_overrides(values: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the config keys to set, given each flag's value. An absent flag has the value None."""
    overrides: dict[str, str] = {}
    for alias in ALIASES:
        if (value := values.get(alias.flag)) is not None:
            if not value:
                raise UserError(f"{alias.flag} is empty. Is a shell variable unset?")
            overrides |= {**alias.implies, alias.key: alias.convert(value)}
    return overrides


def processor_override(is_required: Callable[[], bool]) -> dict[str, str]:
    """Returns the MODEL.DEVICE that the environment variable PROCESSOR asks for, if any.

    Other programs set PROCESSOR too, so an unknown value is an error only if `is_required()`.
    """
    processor = os.environ.get("PROCESSOR", "").strip().lower()
    if processor in _DEVICE_OF_PROCESSOR:
        return {"MODEL.DEVICE": _DEVICE_OF_PROCESSOR[processor]}
    if processor and is_required():
        raise UserError(f"PROCESSOR is {processor!r} in the environment. Set it to cpu or gpu, or unset it.")
    return {}
