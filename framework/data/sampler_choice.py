"""Builds the sampler that DATALOADER.SAMPLER chooses, and checks that a run can rely on it."""

import itertools

import numpy as np
from numpy.typing import NDArray

from framework.config.derived import global_batch_size
from framework.config.node import Config
from framework.data.datasets.filtering import images_to_train_on
from framework.data.datasets.joined import Dataset
from framework.data.orders import Shuffle, repeat_factors
from framework.data.sampler import Order, TrainingSampler
from framework.distributed import comm
from framework.errors import UserError
from framework.registry import SAMPLERS
from framework.registry.component import Component, PerComponent
from framework.runtime.log import logger
from framework.runtime.seeding import peek_random_numbers, preserve_random_state, reseed


def make_sampler(cfg: Config, dataset: Dataset, stream: str = "") -> TrainingSampler:
    """Returns the sampler of DATASETS.TRAIN or, by its name, of one of DATASETS.STREAMS, which is always shuffled."""
    batch_size = global_batch_size(cfg, comm.world_size(), cfg.DATASETS.STREAMS.get(stream))
    component = Component(SAMPLERS, cfg.DATALOADER.SAMPLER)
    order = Shuffle(len(dataset)) if stream else _build_order(cfg, component, dataset, batch_size)
    may_regroup = stream or component.entry.options["may_regroup"]
    groups = dataset.task.batch_groups(dataset.sizes, training=True) if may_regroup else None
    return TrainingSampler(
        order,
        batch_size,
        cfg.SEED,
        groups=None if groups is None else np.array(groups, dtype=np.int64),
        name=stream,
        is_full=bool(cfg.DATASETS.STREAMS),
    )


def _build_order(cfg: Config, component: Component, dataset: Dataset, batch_size: int) -> Order:
    """Builds the component, and returns a function that calls it and checks the indices that it gives."""
    where, kept = f"{component.choice.where('NAME')}: {component}", images_to_train_on(cfg, dataset)
    if cfg.DATALOADER.REPEAT_THRESHOLD and not any(each.takes("repeats") for each in component.walk()):
        raise UserError(f"{where} decides by itself how often an image is shown. Set DATALOADER.REPEAT_THRESHOLD 0.")
    repeats = _repeats(cfg, dataset, kept)
    with preserve_random_state():
        reseed(cfg.SEED, "sampler")
        built = component.build(
            cfg,
            length=len(dataset),
            indices=np.flatnonzero(kept),
            labels=PerComponent(lambda each: dataset.image_labels(where)),
            repeats=repeats,
            epoch_length=len(dataset) if repeats is None else round(repeats.sum()),
            batch_size=batch_size,
            dataset=dataset,
        )

    def checked(epoch: int, random: np.random.RandomState) -> NDArray[np.int64]:
        order = np.asarray(built(epoch, random))
        if order.ndim != 1 or order.dtype.kind not in "iu" or not len(order):
            raise UserError(f"{where} has to return one flat sequence of integers, with at least one in it.")
        if len(wrong := order[(order < 0) | (order >= len(kept))]) or len(wrong := order[~kept[order]]):
            raise UserError(f"{where} has chosen the sample {wrong[0]}, which is not among its `indices`.")
        return order.astype(np.int64, copy=False)

    if not _is_repeatable(checked):
        raise UserError(
            f"{where} depends on more than `epoch` and `random`, so a run could not resume, and its processes could "
            "disagree. Keep no state between calls, and take all random numbers from `random`."
        )
    return checked


def _is_repeatable(order: Order) -> bool:
    """Tells whether two equal calls give the same order, and leave the global generators alone."""
    with preserve_random_state():
        untouched = peek_random_numbers()
        first, second = (order(0, np.random.RandomState(0)).copy() for _ in range(2))
        return peek_random_numbers() == untouched and np.array_equal(first, second)


def _repeats(cfg: Config, dataset: Dataset, kept: NDArray[np.bool_]) -> NDArray[np.float64] | None:
    """Returns how often an epoch shows each training image, or None if that is once for all."""
    repeats = kept.astype(np.float64) * dataset.task.samples_per_image(dataset.sizes)
    if not (threshold := cfg.DATALOADER.REPEAT_THRESHOLD):
        return None if (repeats == 1).all() else repeats
    repeats[kept] *= repeat_factors(list(itertools.compress(dataset.image_labels(), kept)), threshold)
    logger.info(f"With rare classes repeated, an epoch shows {round(repeats.sum()):,} of {kept.sum():,} images.")
    return repeats
