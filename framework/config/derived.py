"""Computes the values that depend on several keys, or on the number of processes."""

import math
import os
import re
from fractions import Fraction
from pathlib import Path

from framework.config.node import Config


def global_batch_size(cfg: Config, world_size: int, stream: Config | None = None) -> int:
    """Returns the images in a step, of DATASETS.TRAIN or of one of DATASETS.STREAMS."""
    images = (stream and stream.IMS_PER_BATCH) or cfg.SOLVER.IMS_PER_BATCH
    return images * (1 if cfg.SOLVER.SCALE_WITH_WORLD_SIZE == "none" else world_size)


def base_lr(cfg: Config, world_size: int) -> float:
    return cfg.SOLVER.BASE_LR * (world_size if cfg.SOLVER.SCALE_WITH_WORLD_SIZE == "batch_and_lr" else 1)


def scaled(cfg: Config, world_size: int) -> Config:
    """Returns a frozen copy with SCALE_WITH_WORLD_SIZE applied, so that it means the same at any world size."""
    copy = cfg.thawed()
    copy.SOLVER.IMS_PER_BATCH = global_batch_size(cfg, world_size)
    for stream in copy.DATASETS.STREAMS.values():
        stream.IMS_PER_BATCH = stream.IMS_PER_BATCH and global_batch_size(cfg, world_size, stream)
    copy.SOLVER.BASE_LR = base_lr(cfg, world_size)
    copy.SOLVER.SCALE_WITH_WORLD_SIZE = "none"
    copy.freeze()
    return copy


def run_length(cfg: Config, iters_per_epoch: int) -> int:
    """Returns the run's length in steps."""
    return cfg.SOLVER.MAX_ITER or cfg.SOLVER.MAX_EPOCHS * iters_per_epoch


def training_datasets(cfg: Config) -> list[Config]:
    """Returns the entries of DATASETS.TRAIN, and then those of every stream."""
    return [*cfg.DATASETS.TRAIN, *(choice for stream in cfg.DATASETS.STREAMS.values() for choice in stream.DATASETS)]


def training_transforms(cfg: Config) -> list[Config]:
    """Returns the entries of INPUT.TRAIN_TRANSFORMS, and then those of every stream."""
    streams = cfg.DATASETS.STREAMS.values()
    return [*cfg.INPUT.TRAIN_TRANSFORMS, *(choice for stream in streams for choice in stream.TRANSFORMS)]


def steps_until(fraction: float, length: int) -> int:
    """Returns how many steps t have t < fraction × length. In floats, 0.07 × 100 would be over 7."""
    return math.ceil(Fraction(str(fraction)) * length)


def output_dir(cfg: Config) -> Path:
    return Path(os.path.expanduser(cfg.OUTPUT_DIR or "output/default"))


def names_of_test_sets(cfg: Config) -> list[str]:
    """Returns a unique name for each test set: its dataset's name, with `_2`, `_3`, ... if that repeats."""
    return distinct_names([choice.NAME for choice in cfg.DATASETS.TEST])


def distinct_names(names: list[str]) -> list[str]:
    uses = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if use == 1 else f"{name}_{use}" for name, use in zip(names, uses, strict=True)]


def results_folder(folder: Path, test_set: str) -> Path:
    """Returns the folder for a test set's result files. The first set's name is "", which gives `folder` itself."""
    return folder / re.sub(r"[^\w-]", "_", test_set)


def checkpoint_dir(cfg: Config) -> Path:
    return Path(os.path.expanduser(cfg.CHECKPOINT.DIR)) if cfg.CHECKPOINT.DIR else output_dir(cfg) / "checkpoints"
