"""Building the mappers and the loaders from a config."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from framework.config.derived import run_length, steps_until, training_transforms
from framework.config.node import Config
from framework.config.open_keys import repeat_statistics
from framework.config.opt_level import channels_last_choice
from framework.data.augmented_mapper import AugmentedMapper, with_input_size
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor
from framework.data.images.decoder import Decoder
from framework.data.images.normalize import PixelFormat
from framework.data.images.pixel_range import require_fitting_bands, settle_range, tones_of
from framework.data.loader.batch_maker import BatchMaker, SlicingBatchMaker, StreamsBatchMaker, choose_batch_maker
from framework.data.loader.loaders import EvaluationLoader, TrainingLoader
from framework.data.loader.workers import Workers
from framework.data.mapper import BATCH_TRANSFORMS_REFUSED, Mapper, Mode
from framework.data.sampler import BatchPlan, evaluation_plans
from framework.data.sampler_choice import make_sampler
from framework.data.transforms.context import takes_context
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
from framework.structures import Batch
from framework.tasks.task import Task


def make_training_loader(cfg: Config, dataset: Dataset) -> TrainingLoader:
    """Returns the loader of the training set and its streams. Its workers start with the first batch."""
    sampler = make_sampler(cfg, dataset)
    length = run_length(cfg, sampler.iters_per_epoch)
    mapper, pixels = make_training_mapper(cfg, dataset, length), training_pixel_format(cfg, dataset.task)
    mapper = _add_cache(cfg, mapper, dataset, "DATASETS.TRAIN")
    make = choose_batch_maker(dataset, mapper, training=True)
    makers = {}
    for name, stream in dataset.streams.items():
        sampler.streams[name] = make_sampler(cfg, stream, name)
        _require_even_split(cfg, name, sampler.batch_size, sampler.streams[name].batch_size)
        own = _add_cache(cfg, make_stream_mapper(cfg, name, dataset.task, length), stream, f"DATASETS.STREAMS.{name}")
        makers[name] = choose_batch_maker(stream, own, training=True)
    workers = _make_workers(cfg, StreamsBatchMaker(make, makers) if makers else make, length)
    return TrainingLoader(dataset, sampler, workers, pixels, length, mapper.cache is not None)


def make_evaluation_loader(cfg: Config, dataset: Dataset, for_losses: bool = False) -> EvaluationLoader:
    """Returns the loader of a test set. With `for_losses`, its targets are prepared for the model, as in training."""
    task, mapper = dataset.task, make_test_mapper(cfg, dataset.task)
    require_fitting_bands(cfg, dataset.indexes)
    groups = task.batch_groups(dataset.sizes, training=False)
    plans = evaluation_plans([0] * len(dataset) if groups is None else groups, cfg.TEST.IMS_PER_BATCH, cfg.SEED)
    if task.has_spatial_targets and mapper.transforms:
        # Transforms that cannot be undone are refused now, and not at the first evaluation.
        with preserve_random_state():
            BatchMaker(dataset, mapper)(plans[0])
    make: Callable[[BatchPlan], Batch]
    if cfg.TEST.AUG.ENABLED and not for_losses:
        make = BatchMaker(dataset, make_predicting_mapper(cfg, task))
    else:
        mapper = _add_cache(cfg, replace(mapper, mode="train" if for_losses else "test"), dataset, "DATASETS.TEST")
        make = choose_batch_maker(dataset, mapper, training=False)
    workers = _make_workers(cfg, make, -(-len(plans) // comm.world_size()))
    return EvaluationLoader(plans, workers, pixel_format(cfg, "DATASETS.TEST"))


def make_training_mapper(cfg: Config, dataset: Dataset, max_iters: int = 0) -> Mapper:
    """Returns the mapper of training samples. It also settles the ranges of pixels and bands, for evaluation too."""
    if line := settle_range(cfg, dataset.indexes):
        logger.info(line)
    require_fitting_bands(cfg, dataset.indexes)
    dataset.task.prepare_training()
    mapper = _make_augmenting_mapper(cfg, dataset.task, cfg.INPUT.TRAIN_TRANSFORMS, cfg.INPUT.BATCH_TRANSFORMS)
    max_iters = max_iters or run_length(cfg, -(-len(dataset) // cfg.SOLVER.IMS_PER_BATCH))
    return replace(mapper, has_batch_transforms=bool(cfg.INPUT.BATCH_TRANSFORMS), max_iters=max_iters)


def make_stream_mapper(cfg: Config, name: str, task: Task, max_iters: int) -> Mapper:
    """Returns the mapper of one of DATASETS.STREAMS."""
    mapper = _make_augmenting_mapper(cfg, task, cfg.DATASETS.STREAMS[name].TRANSFORMS, [])
    return replace(mapper, max_iters=max_iters, is_stream=True)


def make_test_mapper(cfg: Config, task: Task, mode: Mode = "test") -> Mapper:
    """Returns the mapper of INPUT.TEST_TRANSFORMS. It decodes images whole, as whatever serves the model will."""
    sides = {"short_sides": [cfg.INPUT.MIN_SIZE_TEST], "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    return _make_mapper(cfg, task, mode, cfg.INPUT.TEST_TRANSFORMS, False, mirrored_labels={}, **sides)


def make_predicting_mapper(cfg: Config, task: Task, mode: Mode = "test") -> Mapper:
    """Returns the mapper of INPUT.TEST_TRANSFORMS, with the views that TEST.AUG asks for."""
    mapper, augmenting = make_test_mapper(cfg, task, mode), cfg.TEST.AUG
    if not augmenting.ENABLED:
        return mapper
    for method in ("merge_views", "mirror_outputs")[: 1 + augmenting.FLIP]:
        task.require(method, augmenting.where("ENABLED"))
    sizes = [with_input_size(cfg, side, "TEST.AUG.MIN_SIZES") for side in augmenting.MIN_SIZES]
    pairs = class_pairs(task.classes, cfg.INPUT.CLASS_FLIP_PAIRS, False, False)
    return AugmentedMapper(
        **vars(mapper),
        by_size=[make_test_mapper(each, task, mode) for each in sizes] or [mapper],
        mirrored_labels=[pairs.get(label, label) for label in range(len(task.classes))] if augmenting.FLIP else None,
    )


def memory_format(cfg: Config) -> torch.memory_format:
    """Returns the memory layout of images and weights.

    Channels-last is faster, but breaks a model that calls `view` on a feature map, so a model opts in. MPS never gets
    it: BatchNorm's gradients there have been wrong in that layout.
    """
    if (is_wanted := channels_last_choice(cfg)) is None:
        is_wanted = Component(MODELS, cfg.MODEL).entry.options["channels_last"]
    is_mps = torch.backends.mps.is_available() and choose_device(cfg).type == "mps"
    return torch.channels_last if is_wanted and not is_mps else torch.contiguous_format


def count_channels(cfg: Config) -> int:
    """Returns the channels of the model's input. With bands, it first gives each its pixel statistics, in place."""
    repeat_statistics(cfg, bands := len(cfg.INPUT.BAND_RANGES or ()))
    if bands not in (0, channels := len(cfg.MODEL.PIXEL_MEAN)):
        raise UserError(
            f"The images have {bands} bands, but MODEL.PIXEL_MEAN, from the config or the starting weights, has "
            f"{channels} values. Give one for each band, or start from weights for colour images or for {bands} bands."
        )
    return channels


def pixel_format(cfg: Config, source: str) -> PixelFormat:
    """Returns how images are normalised. `source` names them in messages."""
    count_channels(cfg)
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


def log_transform_ends(cfg: Config, length: int, earlier_length: int) -> None:
    """Logs the step at which each transform with an UNTIL ends, and how a new length of the run has moved that."""
    for choice in training_transforms(cfg):
        if choice.UNTIL is not None:
            end, earlier = (steps_until(choice.UNTIL, each) for each in (length, earlier_length))
            line = f"With UNTIL {choice.UNTIL:g}, {choice.NAME} runs for the first {end:,} of the {length:,} steps."
            if end == earlier:
                logger.info(line)
            else:
                logger.warning(f"{line} The run's new length has moved that point from step {earlier:,}.")


def _require_even_split(cfg: Config, name: str, main: int, stream: int) -> None:
    """Refuses a stream's batch size unless every rank's batch and micro-batch can have the main one's share of it."""
    each, extra = divmod(main, comm.world_size())
    sizes = {each, each + bool(extra)}
    count = -(-max(sizes) // (cfg.SOLVER.MICRO_BATCH or main))
    pieces = {size // count + more for size in sizes for more in {0, bool(size % count)}}
    if odd := [piece for piece in sorted(pieces) if piece * stream % main]:
        raise UserError(
            f"{cfg.DATASETS.STREAMS[name].where('IMS_PER_BATCH')}: a stream is split as the main batch is, but "
            f"{odd[0]} of its {main} images, in one pass of one process, would go with {odd[0] * stream / main:.3g} "
            f"of these {stream}. Give a multiple of {main // math.gcd(main, *pieces)}, or change SOLVER.IMS_PER_BATCH, "
            "SOLVER.MICRO_BATCH or the number of processes."
        )


def _make_augmenting_mapper(cfg: Config, task: Task, choices: Sequence[Config], batched: Sequence[Config]) -> Mapper:
    mirroring = [
        any(each.entry.options.get("mirrors") for choice in listed for each in Component(registry, choice).walk())
        for registry, listed in ((TRANSFORMS, choices), (BATCH_TRANSFORMS, batched))
    ]
    mirrored = class_pairs(task.classes, cfg.INPUT.CLASS_FLIP_PAIRS, *mirroring)
    return _make_mapper(cfg, task, "train", choices, cfg.INPUT.REDUCED_DECODING, mirrored_labels=mirrored)


def _make_mapper(
    cfg: Config, task: Task, mode: Mode, choices: Sequence[Config], reduces: bool, **supplied: Any
) -> Mapper:
    decoder = Decoder(count_channels(cfg), tones_of(cfg))
    # What a transform returns has been scaled already.
    convert = functools.partial(as_tensor, channels=decoder.channels, tones=replace(decoder.tones, band_ranges=()))

    def as_transform(component: Component) -> Transform:
        wanted = [takes_context(each.built) for each in component.walk() if each.registry is TRANSFORMS]
        until = component.choice.get("UNTIL")
        return Transform(component.built, component.entry, component.arguments, convert, wanted[0], any(wanted), until)

    components = [Component(TRANSFORMS, choice) for choice in choices]
    for each in (each for component in components for each in component.walk() if each.registry is TRANSFORMS):
        each.adapt = as_transform
    transforms = [component.build(cfg, task=task, **supplied) for component in components]
    scaling = [each for each in transforms[:1] if each.options["sets_scale"] and each.is_steady]
    return Mapper(task, mode, transforms, replace(decoder, fixed=scaling), decoder.for_transforms(transforms, reduces))


def _add_cache(cfg: Config, mapper: Mapper, dataset: Dataset, purpose: str) -> Mapper:
    """Adds the image cache that DATALOADER.CACHE asks for.

    By default there is one, if it fits, on a GPU and for images that keep their scale, since those may be large.
    """
    choice = cfg.DATALOADER.CACHE
    if not (choose_device(cfg).type != "cpu" or mapper.keeps_scale if choice is None else choice):
        return mapper
    from framework.data.images.cache_builder import find_cache

    with wait_for_slow_hosts():
        cache = find_cache(dataset, mapper, purpose, is_required=bool(choice), may_fork=cfg.DATALOADER.NUM_WORKERS != 0)
    return replace(mapper, cache=cache)


def _make_workers(cfg: Config, make: Callable[[BatchPlan], Batch], batches: int) -> Workers:
    """Returns the workers. By default there are no more than `batches`, which is all that they are asked for."""
    raise_open_file_limit()
    count = cfg.DATALOADER.NUM_WORKERS
    if isinstance(make, SlicingBatchMaker):
        # Slicing a batch is quicker than fetching one from another process.
        return Workers(make, count or 0, is_exact=True)
    if count is None:
        cores = cores_per_process(placement())
        # On a CPU the model needs the cores, and is far slower than decoding.
        count = min(max(cores // 8 if choose_device(cfg).type == "cpu" else cores - 1, 1), batches)
    return Workers(make, count)
