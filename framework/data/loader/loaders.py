"""The loaders for training and evaluation."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Self

from framework.data.datasets.joined import Dataset
from framework.data.images.normalize import PixelFormat
from framework.data.loader.damage import DamageCount
from framework.data.loader.packing import unpack_targets
from framework.data.loader.workers import Workers
from framework.data.sampler import BatchPlan, TrainingSampler
from framework.distributed import comm
from framework.structures import Batch


def _with_draws(pixel_format: PixelFormat, batch: Batch, plan: BatchPlan) -> Batch:
    batch.draws, batch.longest = pixel_format.draws(plan), plan.longest
    return batch


class TrainingLoader:
    """An iterator over this process's batches for a whole run, with pixels as uint8.

    Attributes:
        dataset: the training sets, joined.
        classes: their class names, by label.
        iters_per_epoch: the steps in one pass over them.
        is_cached: the images come from the image cache.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: TrainingSampler,
        workers: Workers,
        pixel_format: PixelFormat,
        length: int,
        is_cached: bool,
    ) -> None:
        self.dataset = dataset
        self.classes = dataset.classes
        self.iters_per_epoch = sampler.iters_per_epoch
        self.pixel_format = pixel_format
        self.num_workers, self.is_cached = workers.count, is_cached
        self._sampler, self._workers, self._length = sampler, workers, length
        self._damage = DamageCount(sum(map(len, dataset.with_streams)))
        indexes = [index for each in dataset.with_streams for index in each.indexes]
        self._damage.add(str(index.path(position)) for index in indexes for position in index.damaged)
        self._step = 0
        self._batches: Iterator[Batch] | None = None

    def seek(self, step: int) -> None:
        """Makes the batch of `step` the next one, without loading those before it."""
        self._step, self._batches = step, None

    def __iter__(self) -> Self:
        self.packed_batches()
        return self

    def __next__(self) -> Batch:
        return unpack_targets(next(self.packed_batches()))

    def packed_batches(self) -> Iterator[Batch]:
        """Starts the workers, and returns the batches to come, with their targets as the workers packed them."""
        if self._batches is None:
            sampler, rank, world_size = self._sampler, comm.rank(), comm.world_size()
            plans, again = itertools.tee(
                sampler.plan(step, rank, world_size) for step in range(self._step, self._length)
            )
            self._batches = map(functools.partial(_with_draws, self.pixel_format), self._workers.load(plans), again)
        return map(self._count, self._batches)

    def _count(self, batch: Batch) -> Batch:
        self._damage.add(batch.damaged)
        self._step += 1
        return batch

    def close(self) -> None:
        """Ends the workers. They start again if another batch is asked for."""
        self._batches = None
        self._workers.close()


class EvaluationLoader:
    """This process's share of a test set's batches. Each iteration is one pass.

    Attributes:
        rounds: the most batches that any process has.
    """

    def __init__(self, plans: list[BatchPlan], workers: Workers, pixel_format: PixelFormat) -> None:
        self.pixel_format = pixel_format
        self.num_workers = workers.count
        self.rounds = -(-len(plans) // comm.world_size())
        self._all_plans = plans
        self._plans = plans[comm.rank() :: comm.world_size()]
        self._dummy = dataclasses.replace(plans[0], indices=plans[0].indices[:1], size=0)
        self._workers = workers

    def positions(self, round_number: int, rank: int) -> list[int]:
        """Returns the indices of the samples that `rank` gets in a round."""
        return self._all_plans[round_number * comm.world_size() + rank].indices

    def padded(self) -> Self:
        """Returns a copy that has a batch in every round. Those that are added are dummy batches."""
        padded = copy.copy(self)
        padded._plans = self._plans + [self._dummy] * (self.rounds - len(self._plans))
        return padded

    def start(self) -> None:
        """Starts the workers, with nothing to do yet."""
        self._workers.load(())

    def __iter__(self) -> Iterator[Batch]:
        return map(unpack_targets, self.packed_batches())

    def packed_batches(self) -> Iterator[Batch]:
        """Starts a pass, whose targets are as the workers packed them."""
        return self._workers.load(self._plans)

    def close(self) -> None:
        self._workers.close()
