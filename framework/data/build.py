"""Building the mappers and the loaders from a config."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from framework.config.derived import global_batch_size, run_length
from framework.config.node import Config
from framework.config.opt_level import channels_last_choice
from framework.data.datasets.joined import Dataset
from framework.data.images.cache_builder import find_cache
from framework.data.images.convert import as_tensor
from framework.data.images.decoder import Decoder
from framework.data.images.normalize import PixelFormat
from framework.data.images.pixel_range import settle_range, tones_of
from framework.data.loader.batch_maker import BatchMaker, SlicingBatchMaker, choose_batch_maker
from framework.data.loader.loaders import EvaluationLoader, TrainingLoader
from framework.data.loader.workers import Workers
from framework.data.mapper import BATCH_TRANSFORMS_REFUSED, Mapper, Mode
from framework.data.sampler import TrainingSampler, evaluation_plans, repeat_factors
from framework.data.transforms.flip_pairs import class_pairs
from framework.data.transforms.transform import Transform
from framework.distributed import comm
from framework.distributed.device import choose_device
from framework.distributed.environment import cores_per_process, placement
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.errors import UserError
from framework.registry import BATCH_TRANSFORMS, MODELS, TRANSFORMS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.runtime.open_files import raise_open_file_limit
from framework.runtime.seeding import preserve_random_state
from framework.tasks.task import Task


def make_training_loader(cfg: Config, dataset: Dataset) -> TrainingLoader:
    """Returns the loader of the training set. Its workers start with the first batch."""
    sampler, pixels = _make_sampler(cfg, dataset), training_pixel_format(cfg, dataset.task)
    length = run_length(cfg, sampler.iters_per_epoch)
    mapper = _add_cache(cfg, make_training_mapper(cfg, dataset), dataset, "DATASETS.TRAIN")
    workers = _make_workers(cfg, dataset, mapper, length, training=True)
    return TrainingLoader(dataset, sampler, workers, pixels, length, mapper.cache is not None)


def make_evaluation_loader(cfg: Config, dataset: Dataset, for_losses: bool = False) -> EvaluationLoader:
    """Returns the loader of a test set. With `for_losses`, its targets are prepared for the model, as in training."""
    task, mapper = dataset.task, make_test_mapper(cfg, dataset.task)
    groups = task.batch_groups(dataset.sizes, training=False)
    plans = evaluation_plans([0] * len(dataset) if groups is None else groups, cfg.TEST.IMS_PER_BATCH, cfg.SEED)
    if task.has_spatial_targets and mapper.transforms:
        # Transforms that cannot be undone are refused now, and not at the first evaluation.
        with preserve_random_state():
            BatchMaker(dataset, mapper)(plans[0])
    mapper = _add_cache(cfg, replace(mapper, mode="train" if for_losses else "test"), dataset, "DATASETS.TEST")
    workers = _make_workers(cfg, dataset, mapper, -(-len(plans) // comm.world_size()), training=False)
    return EvaluationLoader(plans, workers, pixel_format(cfg, "DATASETS.TEST"))


def make_training_mapper(cfg: Config, dataset: Dataset) -> Mapper:
    """Returns the mapper of training samples. It also settles INPUT.PIXEL_RANGE, for evaluation too."""
    if line := settle_range(cfg, dataset.indexes):
        logger.info(line)
    dataset.task.prepare_training()
    mirroring = [
        any(Component(registry, choice).entry.options["mirrors"] for choice in choices)
        for registry, choices in (
            (TRANSFORMS, cfg.INPUT.TRAIN_TRANSFORMS),
            (BATCH_TRANSFORMS, cfg.INPUT.BATCH_TRANSFORMS),
        )
    ]
    mirrored = class_pairs(dataset.classes, cfg.INPUT.CLASS_FLIP_PAIRS, *mirroring)
    mapper = _make_mapper(
        cfg, dataset.task, "train", cfg.INPUT.TRAIN_TRANSFORMS, cfg.INPUT.REDUCED_DECODING, mirrored_labels=mirrored
    )
    return replace(mapper, has_batch_transforms=bool(cfg.INPUT.BATCH_TRANSFORMS))


def make_test_mapper(cfg: Config, task: Task, mode: Mode = "test") -> Mapper:
    """Returns the mapper of INPUT.TEST_TRANSFORMS. It decodes images whole, as whatever serves the model will."""
    sides = {"short_sides": [cfg.INPUT.MIN_SIZE_TEST], "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    return _make_mapper(cfg, task, mode, cfg.INPUT.TEST_TRANSFORMS, False, mirrored_labels={}, **sides)


def memory_format(cfg: Config) -> torch.memory_format:
    """Returns the memory layout of images and weights.

    Channels-last is faster, but breaks a model that calls `view` on a feature map, so a model opts in. MPS never gets
    it: BatchNorm's gradients there have been wrong in that layout.
    """
    if (is_wanted := channels_last_choice(cfg)) is None:
        is_wanted = Component(MODELS, cfg.MODEL).entry.options["channels_last"]
    is_mps = torch.backends.mps.is_available() and choose_device(cfg).type == "mps"
    return torch.channels_last if is_wanted and not is_mps else torch.contiguous_format


def pixel_format(cfg: Config, source: str) -> PixelFormat:
    """Returns how images are normalised. `source` names them in messages."""
    mean, std = tuple(cfg.MODEL.PIXEL_MEAN), tuple(cfg.MODEL.PIXEL_STD)
    if len(mean) != len(std) or not std:
        raise UserError(f"{cfg.MODEL.where('PIXEL_MEAN')} and MODEL.PIXEL_STD need one value each for every channel.")
    if max(std) < 1 and max(mean) <= 1:
        raise UserError(
            f"{cfg.MODEL.where('PIXEL_STD')} is {list(std)}, but pixels run from 0 to 255. "
            "Multiply it and MODEL.PIXEL_MEAN by 255."
        )
    return PixelFormat(mean, std, memory_format(cfg), source)


def training_pixel_format(cfg: Config, task: Task) -> PixelFormat:
    """Returns the pixel format of training, which also applies INPUT.BATCH_TRANSFORMS."""
    if cfg.INPUT.BATCH_TRANSFORMS and task.has_spatial_targets:
        raise UserError(BATCH_TRANSFORMS_REFUSED)
    built = [Component(BATCH_TRANSFORMS, choice).build(cfg) for choice in cfg.INPUT.BATCH_TRANSFORMS]
    return replace(pixel_format(cfg, "DATASETS.TRAIN"), transforms=built)


def _make_sampler(cfg: Config, dataset: Dataset) -> TrainingSampler:
    threshold = cfg.DATALOADER.REPEAT_THRESHOLD
    groups = dataset.task.batch_groups(dataset.sizes, training=True)
    sampler = TrainingSampler(
        len(dataset),
        global_batch_size(cfg, comm.world_size()),
        cfg.SEED,
        groups=None if groups is None else np.array(groups, dtype=np.int64),
        repeats=repeat_factors(dataset.image_labels(), threshold) if threshold else None,
    )
    if threshold:
        logger.info(f"With rare classes repeated, an epoch shows {sampler.epoch_length:,} of {len(dataset):,} images.")
    return sampler


def _make_mapper(
    cfg: Config, task: Task, mode: Mode, choices: Sequence[Config], reduces: bool, **supplied: Any
) -> Mapper:
    decoder = Decoder(len(cfg.MODEL.PIXEL_MEAN), tones_of(cfg))
    convert = functools.partial(as_tensor, channels=decoder.channels, tones=decoder.tones)
    transforms = []
    for choice in choices:
        component = Component(TRANSFORMS, choice)
        call = component.build(cfg, task=task, **supplied)
        transforms.append(Transform(call, component.entry, component.arguments, convert))
    return Mapper(task, mode, transforms, decoder, decoder.for_transforms(transforms, reduces))


def _add_cache(cfg: Config, mapper: Mapper, dataset: Dataset, purpose: str) -> Mapper:
    """Adds the image cache that DATALOADER.CACHE asks for. By default a run on a GPU gets one, if it fits."""
    choice = cfg.DATALOADER.CACHE
    if not (choose_device(cfg).type != "cpu" if choice is None else choice):
        return mapper
    with wait_for_slow_hosts():
        cache = find_cache(dataset, mapper, purpose, is_required=bool(choice), may_fork=cfg.DATALOADER.NUM_WORKERS != 0)
    return replace(mapper, cache=cache)


def _make_workers(cfg: Config, dataset: Dataset, mapper: Mapper, batches: int, training: bool) -> Workers:
    """Returns the workers. By default there are no more than `batches`, which is all that they are asked for."""
    raise_open_file_limit()
    count, make = cfg.DATALOADER.NUM_WORKERS, choose_batch_maker(dataset, mapper, training)
    if isinstance(make, SlicingBatchMaker):
        # Slicing a batch is quicker than fetching one from another process.
        return Workers(make, count or 0, is_exact=True)
    if count is None:
        cores = cores_per_process(placement())
        # On a CPU the model needs the cores, and is far slower than decoding.
        count = min(max(cores // 8 if choose_device(cfg).type == "cpu" else cores - 1, 1), batches)
    return Workers(make, count)
