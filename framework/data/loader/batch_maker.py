"""Making the batch that a plan describes: sample by sample, or by one of two shortcuts that skip the mapper."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from framework.annotations.image_files import DamagedImage
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import size_of
from framework.data.images.normalize import BatchTransform
from framework.data.mapper import MOST_SUBSTITUTES, Mapper
from framework.data.sampler import BatchPlan
from framework.data.shortcuts import offers
from framework.errors import UserError, some_of
from framework.registry import BATCH_TRANSFORMS
from framework.runtime.seeding import derive_seed, reseed
from framework.runtime.shared_memory import new_tensor
from framework.structures import Batch, Streams
from framework.tasks.collate import Sample, ShapeMismatch

_SAMPLE_METHODS = ("before_transforms", "apply_transform", "after_transforms", "collate")


@dataclass(frozen=True)
class BatchMaker:
    """Maps a plan's samples and collates them. The result depends on the plan alone, whichever process makes it.

    In `training`, another sample takes a damaged image's place, and the batch's `damaged` names that.
    """

    dataset: Dataset
    mapper: Mapper
    training: bool = False

    def __call__(self, plan: BatchPlan) -> Batch:
        damaged: list[str] = []
        places = enumerate(plan.indices, plan.first)
        loaded = [self._load_or_substitute((*plan.seeds, place), index, plan.step, damaged) for place, index in places]
        try:
            images, targets = self.mapper.collate([sample for _, sample in loaded], self.training)
        except ShapeMismatch as error:
            by_size = {size_of(image): index for index, (image, _) in reversed(loaded)}
            named = (f"{self.dataset.describe(index)} has {size}" for size, index in by_size.items())
            raise UserError(f"{error} As (height, width), {some_of(named, 2)}.") from None
        batch = Batch(images, targets, plan.size, plan.weight)
        batch.damaged = damaged
        return batch

    def _load_or_substitute(
        self, position: tuple[int | str, ...], index: int, step: int, damaged: list[str]
    ) -> tuple[int, Sample]:
        for attempt in range(MOST_SUBSTITUTES if self.training else 0):
            with suppress(DamagedImage):
                return index, self._load(position, index, step, damaged)
            damaged.append(self.dataset.describe(index))
            index = derive_seed(*position, "substitute", attempt) % len(self.dataset)
        return index, self._load(position, index, step, damaged)

    def _load(self, position: tuple[int | str, ...], index: int, step: int, damaged: list[str]) -> Sample:
        reseed(*position)
        try:
            return self.mapper(self.dataset, index, step, damaged)
        except UserError as error:
            name = self.dataset.describe(index)
            if name in str(error):
                raise
            raise (DamagedImage if isinstance(error, DamagedImage) else UserError)(f"{name}: {error}") from None
        except StopIteration as error:  # let through, it would pass for the end of the data
            raise RuntimeError(f"Loading {self.dataset.describe(index)} raised StopIteration.") from error
        except Exception as error:
            error.add_note(f"This happened while loading {self.dataset.describe(index)}.")
            raise


@dataclass(frozen=True)
class CachedBatchMaker:
    """Copies a batch straight from the image cache, where that holds the images after all their transforms."""

    fallback: BatchMaker

    def __call__(self, plan: BatchPlan) -> Batch:
        dataset, cache = self.fallback.dataset, self.fallback.mapper.cache
        if cache is None or (images := cache.batch(plan.indices)) is None:
            return self.fallback(plan)
        targets = torch.tensor(list(map(dataset.parts[0].samples.target, plan.indices)))
        return Batch(images, targets, plan.size, plan.weight)


@dataclass(frozen=True)
class SlicingBatchMaker:
    """Takes a batch from a dataset in memory, and augments all its images at once.

    A sample's augmentation depends on its place in the run alone, as it does in BatchMaker.
    """

    get_batch: Callable[[list[int]], tuple[Any, Any]]
    transforms: Sequence[BatchTransform]

    def __call__(self, plan: BatchPlan) -> Batch:
        images, targets = self.get_batch(plan.indices)
        for number, transform in enumerate(self.transforms):
            images = transform(images, plan.draws("batched", number))
        if get_worker_info():
            images = new_tensor(*images.shape).copy_(images)
        return Batch(images, targets, plan.size, plan.weight)


@dataclass(frozen=True)
class StreamsBatchMaker:
    """Makes a step's batch of DATASETS.TRAIN, with those of DATASETS.STREAMS as its `streams`."""

    main: Callable[[BatchPlan], Batch]
    streams: Mapping[str, Callable[[BatchPlan], Batch]]

    def __call__(self, plan: BatchPlan) -> Batch:
        batch = self.main(plan)
        batch.streams = Streams({name: make(plan.streams[name]) for name, make in self.streams.items()})
        batch.damaged = [file for each in (batch, *batch.streams.values()) for file in each.damaged]
        return batch


def choose_batch_maker(dataset: Dataset, mapper: Mapper, training: bool) -> Callable[[BatchPlan], Batch]:
    """Returns the fastest maker that the task, the dataset and the transforms allow."""
    general, (part, *others) = BatchMaker(dataset, mapper, training), dataset.parts
    if others or part.label_map is not None or not offers(mapper.task, "allows_shortcuts", *_SAMPLE_METHODS):
        return general
    if offers(part.samples, "get_batch", "__getitem__"):
        batched = list(map(_batched_form, mapper.transforms))
        if all(batched) and part.samples.get_batch([0])[0].shape[1] == mapper.decoder.channels:
            return SlicingBatchMaker(part.samples.get_batch, batched)
    is_all_cached = mapper.cache and len(mapper.cache.decoder.fixed) == len(mapper.transforms)
    if is_all_cached and offers(part.samples, "image_file", "__getitem__") and hasattr(part.samples, "target"):
        return CachedBatchMaker(general)
    return general


def _batched_form(transform: Any) -> Any:
    """Returns the batch transform that does the same to the images, or None if there is none."""
    name = transform.options["batched"]
    # A batch transform leaves the labels.
    if not name or not transform.is_steady or transform.arguments.get("mirrored_labels"):
        return None
    entry = BATCH_TRANSFORMS.prefer_built_in().entry(name)
    own = {key: value for key, value in transform.arguments.items() if key not in ("mirrored_labels", "task")}
    return functools.partial(entry.target, **own)
