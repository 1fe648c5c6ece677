"""Plans each step's batches: cuts an epoch's order into global batches, and those into each rank's."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from framework.errors import UserError
from framework.runtime.seeding import derive_seed

# A built DATALOADER.SAMPLER: a function of the epoch and its random numbers.
Order = Callable[[int, np.random.RandomState], NDArray[np.int64]]


@dataclass(frozen=True)
class BatchPlan:
    """All that a worker needs to make one process's batch. `size`, `weight` and `longest` are as in `Batch`.

    Sample k of the plan is seeded by `(*seeds, first + k)`, which is its place in the run. `streams` has the plans of
    DATASETS.STREAMS for the same step.
    """

    indices: list[int]
    seeds: tuple[int | str, ...]
    first: int
    size: int
    weight: float = 1.0
    longest: int = 0
    step: int = 0
    streams: Mapping[str, "BatchPlan"] = field(default_factory=dict)

    def draws(self, *purpose: int | str) -> torch.Tensor:
        """Returns (N, 4) random numbers from 0 to under 1, which depend only on each sample's place in the run."""
        bits = np.random.Philox(key=derive_seed(*self.seeds, *purpose), counter=self.first)
        return torch.from_numpy((bits.random_raw((len(self.indices), 4)) >> 40).astype(np.float32) / 2**24)


class TrainingSampler:
    """Chooses each step's global batch from the seed and the step alone.

    Args:
        order: returns an epoch's samples, in order. Every epoch has as many.
        groups: a number for each sample. A batch holds samples of one group, but for what is left over of each.
        name: its name in DATASETS.STREAMS, or "" for DATASETS.TRAIN.
        is_full: an epoch's last batch is filled up with the epoch's first samples.

    Attributes:
        streams: the samplers of DATASETS.STREAMS, whose batches are split over the ranks in this one's proportions.
    """

    def __init__(
        self,
        order: Order,
        batch_size: int,
        seed: int,
        groups: NDArray[np.int64] | None = None,
        name: str = "",
        is_full: bool = False,
    ) -> None:
        self.streams: dict[str, TrainingSampler] = {}
        self._seeds, self._is_full = (seed, "stream", name) if name else (seed,), is_full
        self._draw_order, self.batch_size, self._groups = order, batch_size, groups
        self.epoch_length = len(order(0, self._random(0)))
        self.iters_per_epoch = -(-self.epoch_length // batch_size)
        self._epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, dtype=np.int64)

    def plan(self, step: int, rank: int = 0, world_size: int = 1) -> BatchPlan:
        """Returns the plan of a rank's batch. Those differ by one sample at most, and the larger come first."""
        left = self.epoch_length - step % self.iters_per_epoch * self.batch_size
        total = self.batch_size if self._is_full else min(self.batch_size, left)
        each, extra = divmod(total, world_size)
        start, size = rank * each + min(rank, extra), each + (rank < extra)
        weight, longest = size * world_size / total, -(-total // world_size)
        streams = {}
        for name, other in self.streams.items():
            its_start, its_size, its_longest = (n * other.batch_size // total for n in (start, size, longest))
            streams[name] = other._plan(step, its_start, its_size, its_longest, weight, {})
        return self._plan(step, start, size, longest, weight, streams)

    def _plan(
        self, step: int, start: int, size: int, longest: int, weight: float, streams: Mapping[str, BatchPlan]
    ) -> BatchPlan:
        epoch, batch = divmod(step, self.iters_per_epoch)
        # A rank with no samples still has to take part in the step, so it repeats the batch's first.
        first = batch * self.batch_size + (start if size else 0)
        indices = self._epoch_order(epoch)[first : first + max(size, 1)].tolist()
        return BatchPlan(indices, (*self._seeds, "train", epoch), first, size, weight, longest, step, streams)

    def _random(self, epoch: int) -> np.random.RandomState:
        # RandomState, unlike Generator, promises the same numbers in every NumPy version.
        return np.random.RandomState(derive_seed(*self._seeds, "order", epoch))

    def _epoch_order(self, epoch: int) -> NDArray[np.int64]:
        if epoch != self._epoch:
            order = self._draw_order(epoch, random := self._random(epoch))
            if len(order) != self.epoch_length:
                raise UserError(
                    f"DATALOADER.SAMPLER gives {len(order):,} samples for epoch {epoch}, and {self.epoch_length:,} for "
                    "epoch 0. Every epoch has to be equally long."
                )
            if self._is_full:
                order = np.resize(order, self.iters_per_epoch * self.batch_size)
            if self._groups is not None:
                order = _grouped(order, self._groups, self.batch_size, random)
            self._order, self._epoch = order, epoch
        return self._order


def _grouped(
    order: NDArray[np.int64], groups: NDArray[np.int64], batch_size: int, random: np.random.RandomState
) -> NDArray[np.int64]:
    members = [order[groups[order] == group] for group in np.unique(groups)]
    whole, rests = zip(*(np.split(each, [len(each) - len(each) % batch_size]) for each in members), strict=True)
    batches, last = np.split(np.concatenate([*whole, *rests]), [len(order) - len(order) % batch_size])
    return np.concatenate([random.permutation(batches.reshape(-1, batch_size)).ravel(), last])


def evaluation_plans(sizes: Sequence[Hashable], batch_size: int, seed: int) -> list[BatchPlan]:
    """Plans batches that hold every sample once. Ranks take them whole, so none depends on the number of ranks."""
    batches = batches_of_alike(sizes, batch_size)
    firsts = itertools.accumulate(map(len, batches), initial=0)
    return [BatchPlan(batch, (seed, "test"), first, len(batch)) for batch, first in zip(batches, firsts, strict=False)]


def batches_of_alike(sizes: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Batches the positions that have the same size, in the order of each batch's first. A size of None is alone."""
    batches: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    for position, size in enumerate(sizes):
        if size is None or size not in filling or len(filling[size]) == batch_size:
            filling[size] = []
            batches.append(filling[size])
        filling[size].append(position)
    return batches
