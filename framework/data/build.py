"""Building the loaders from a config."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from framework.config.derived import global_batch_size, run_length
from framework.config.node import Config
from framework.config.opt_level import channels_last_choice
from framework.data.datasets.joined import Dataset
from framework.data.images.cache_builder import cache_if_it_fits, cache_of
from framework.data.images.decoder import Decoder, classifier_decoder
from framework.data.images.normalize import PixelFormat
from framework.data.images.pixel_range import settle_range, tones_of
from framework.data.loader.batch_maker import BatchMaker, CachedBatches
from framework.data.loader.loaders import EvaluationLoader, TrainingLoader
from framework.data.loader.workers import Workers
from framework.data.mapper import SampleMaker
from framework.data.sampler import BatchPlan, TrainingSampler, evaluation_plans, repeat_factors
from framework.data.transforms.flip_pairs import class_pairs, keypoint_pairs
from framework.distributed import comm
from framework.distributed.device import choose_device
from framework.distributed.environment import cores_per_process, placement
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.errors import UserError
from framework.registry import BATCH_TRANSFORMS, TRANSFORMS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.runtime.open_files import raise_open_file_limit
from framework.runtime.seeding import preserve_random_state
from framework.structures import Batch
from framework.tasks.build import model_option, task_of
from framework.tasks.classification.in_memory import InMemory, slicer_for
from framework.tasks.collate import collate_classification, collate_detection


def make_training_loader(cfg: Config, dataset: Dataset) -> TrainingLoader:
    """Returns the loader of the training set. Its workers start with the first batch."""
    sampler = _sampler(cfg, dataset)
    pixels = training_pixel_format(cfg)
    length = run_length(cfg, sampler.iters_per_epoch)
    samples = _with_cache(cfg, training_sample_maker(cfg, dataset), dataset, "DATASETS.TRAIN")
    workers = _workers(cfg, dataset, samples, length, is_training=True)
    return TrainingLoader(dataset, sampler, workers, pixels, length, samples.cache is not None)


def training_sample_maker(cfg: Config, dataset: Dataset) -> SampleMaker:
    """Returns the maker of training samples. It also settles INPUT.PIXEL_RANGE, for evaluation too."""
    if line := settle_range(cfg, [part.samples.index for part in dataset.parts if part.is_its_files]):
        logger.info(line)
    sides = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN
    flips = keypoint_pairs(cfg, dataset.vocabulary.keypoints), class_pairs(cfg, dataset.classes)
    return _sample_maker(cfg, cfg.INPUT.TRAIN_TRANSFORMS, *sides, *flips, cfg.INPUT.REDUCED_DECODING)


def evaluation_sample_maker(cfg: Config) -> SampleMaker:
    sides = [cfg.INPUT.MIN_SIZE_TEST], cfg.INPUT.MAX_SIZE_TEST
    # Decoded whole, as whatever serves the model will decode them.
    return _sample_maker(cfg, cfg.INPUT.TEST_TRANSFORMS, *sides, (), {}, reduces=False)


def make_evaluation_loader(cfg: Config, dataset: Dataset, for_losses: bool = False) -> EvaluationLoader:
    """`for_losses` gives a detector's targets as training does: in the pixels of its input."""
    # Padding moves a detector's predictions, so an image shares a batch only with those of its own size.
    sizes = dataset.sizes() if task_of(cfg).detects else [()] * len(dataset)
    plans, samples = evaluation_plans(sizes, cfg.TEST.IMS_PER_BATCH, cfg.SEED), evaluation_sample_maker(cfg)
    if task_of(cfg).detects and samples.transforms:
        # Transforms that cannot be undone are refused now, and not at the first evaluation.
        with preserve_random_state():
            BatchMaker(dataset, samples.for_detector_test, collate_detection)(plans[0])
    samples, rounds = _with_cache(cfg, samples, dataset, "DATASETS.TEST"), -(-len(plans) // comm.world_size())
    workers = _workers(cfg, dataset, samples, rounds, is_training=False, for_losses=for_losses)
    return EvaluationLoader(plans, workers, pixel_format(cfg, "DATASETS.TEST"))


def memory_format(cfg: Config) -> torch.memory_format:
    """Returns the layout of images and weights.

    Channels-last is faster, but breaks a model that calls `view` on a feature map, so a model opts in. MPS never gets
    it: BatchNorm's gradients there have been wrong in that layout.
    """
    is_mps = torch.backends.mps.is_available() and choose_device(cfg).type == "mps"
    channels_last = model_option(cfg, "channels_last", channels_last_choice(cfg)) and not is_mps
    return torch.channels_last if channels_last else torch.contiguous_format


def _sampler(cfg: Config, dataset: Dataset) -> TrainingSampler:
    threshold = cfg.DATALOADER.REPEAT_THRESHOLD
    sampler = TrainingSampler(
        len(dataset),
        global_batch_size(cfg, comm.world_size()),
        cfg.SEED,
        groups=dataset.aspect_groups() if task_of(cfg).detects and cfg.DATALOADER.ASPECT_RATIO_GROUPING else None,
        repeats=repeat_factors(dataset.image_labels(), threshold) if threshold else None,
    )
    if threshold:
        logger.info(f"With rare classes repeated, an epoch shows {sampler.epoch_length:,} of {len(dataset):,} images.")
    return sampler


def pixel_format(cfg: Config, source: str) -> PixelFormat:
    mean, std = tuple(cfg.MODEL.PIXEL_MEAN), tuple(cfg.MODEL.PIXEL_STD)
    if len(mean) != len(std) or not std:
        raise UserError(f"{cfg.MODEL.where('PIXEL_MEAN')} and MODEL.PIXEL_STD need one value each for every channel.")
    if max(std) < 1 and max(mean) <= 1:
        raise UserError(
            f"{cfg.MODEL.where('PIXEL_STD')} is {list(std)}, but pixels run from 0 to 255. "
            "Multiply it and MODEL.PIXEL_MEAN by 255."
        )
    return PixelFormat(mean, std, memory_format(cfg), source)


def training_pixel_format(cfg: Config) -> PixelFormat:
    choices = cfg.INPUT.BATCH_TRANSFORMS
    if choices and task_of(cfg).detects:
        raise UserError(
            f"{cfg.INPUT.where('BATCH_TRANSFORMS')} are for classifiers: they would leave boxes where they were. "
            "Use INPUT.TRAIN_TRANSFORMS."
        )
    built = [Component(BATCH_TRANSFORMS, choice).build(input_size=list(cfg.INPUT.SIZE)) for choice in choices]
    return replace(pixel_format(cfg, "DATASETS.TRAIN"), transforms=built)


def _sample_maker(
    cfg: Config,
    choices: Sequence[Config],
    short_sides: list[int],
    longest_side: int,
    pairs: Sequence[tuple[int, int]],
    mirrored_labels: dict[int, int],
    reduces: bool,
) -> SampleMaker:
    task, channels = task_of(cfg), len(cfg.MODEL.PIXEL_MEAN)
    sizes = {"input_size": list(cfg.INPUT.SIZE), "short_sides": list(short_sides), "longest_side": longest_side}
    components = [Component(TRANSFORMS, choice) for choice in choices]
    transforms = [each.build(**sizes, mirrored_labels=mirrored_labels) for each in components]
    tones = tones_of(cfg)
    decoder = (
        Decoder(channels, tones=tones) if task.detects else classifier_decoder(transforms, channels, reduces, tones)
    )
    needs = ["masks"] * task.masks + ["keypoints"] * task.keypoints
    return SampleMaker(transforms, decoder, needs, pairs, [each.entry.options["_outlines"] for each in components])


def _with_cache(cfg: Config, samples: SampleMaker, dataset: Dataset, purpose: str) -> SampleMaker:
    """Adds the image cache that DATALOADER.CACHE asks for. By default a run on a GPU gets one, if it fits."""
    choice = cfg.DATALOADER.CACHE
    for part in dataset.parts:
        if choice and not (part.is_its_files or isinstance(part.samples, InMemory)):
            logger.warning(f"DATALOADER.CACHE leaves out the dataset {part.name!r}, which loads its images itself.")
    is_wanted = choose_device(cfg).type != "cpu" if choice is None else choice
    if not (is_wanted and any(part.is_its_files for part in dataset.parts)):
        return samples
    find = cache_of if choice else cache_if_it_fits
    with wait_for_slow_hosts():
        return replace(samples, cache=find(dataset, samples.decoder, purpose, cfg.DATALOADER.NUM_WORKERS != 0))


def _workers(
    cfg: Config, dataset: Dataset, samples: SampleMaker, batches: int, is_training: bool, for_losses: bool = True
) -> Workers:
    """By default there are no more workers than `batches`, which is how many they are asked for at a time."""
    raise_open_file_limit()
    count = cfg.DATALOADER.NUM_WORKERS
    make: Callable[[BatchPlan], Batch]
    if task_of(cfg).detects:
        make_sample = samples.for_detector if for_losses else samples.for_detector_test
        collate = functools.partial(collate_detection, multiple=cfg.INPUT.PAD_MULTIPLE if is_training else 1)
        make = BatchMaker(dataset, make_sample, collate, is_training)
    elif slicer := slicer_for(dataset, samples.transforms, samples.channels):
        # Slicing a batch is quicker than fetching one from another process.
        return Workers(slicer, count or 0, is_exact=True)
    else:
        make = BatchMaker(dataset, samples.for_classifier, collate_classification, is_training)
        if samples.cache and len(samples.decoder.fixed) == len(samples.transforms):
            make = CachedBatches(samples.cache, make)
    return Workers(make, min(_default_workers(cfg), batches) if count is None else count)


def _default_workers(cfg: Config) -> int:
    cores = cores_per_process(placement())
    # On a CPU the model needs the cores, and is far slower than decoding.
    count = cores // 8 if choose_device(cfg).type == "cpu" else cores - 1
    return max(count, 1)
