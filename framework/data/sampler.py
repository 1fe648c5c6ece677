"""Which samples make up a batch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from framework.seeding import derive_seed


@dataclass(frozen=True)
class BatchPlan:
    """All that a worker needs to make one process's batch. `size` and `weight` are as in `Batch`.

    Sample k of the plan is seeded by `(*stream, first + k)`, which is its place in the run.
    """

    indices: list[int]
    stream: tuple[int | str, ...]
    first: int
    size: int
    weight: float = 1.0


class TrainingSampler:
    """The global batch at a step as a function of the seed and that step. An epoch shows every sample once."""

    def __init__(self, length: int, batch_size: int, seed: int) -> None:
        self._length, self._batch_size, self._seed = length, batch_size, seed
        self.iters_per_epoch = -(-length // batch_size)
        self._epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, dtype=np.int64)

    def plan(self, step: int, rank: int = 0, world_size: int = 1) -> BatchPlan:
        """A rank's slice. Slices differ by one sample at most, and the larger come first."""
        epoch, batch = divmod(step, self.iters_per_epoch)
        start = batch * self._batch_size
        total = min(self._batch_size, self._length - start)
        each, extra = divmod(total, world_size)
        size = each + (rank < extra)
        # A rank with no samples still has to take part in the step, so it repeats the batch's first.
        first = start + rank * each + min(rank, extra) if size else start
        indices = self._epoch_order(epoch)[first : first + max(size, 1)].tolist()
        return BatchPlan(indices, (self._seed, "train", epoch), first, size, size * world_size / total)

    def _epoch_order(self, epoch: int) -> NDArray[np.int64]:
        if epoch != self._epoch:
            # RandomState, unlike Generator, promises the same numbers in every NumPy version.
            self._order = np.random.RandomState(derive_seed(self._seed, "order", epoch)).permutation(self._length)
            self._epoch = epoch
        return self._order


def evaluation_plans(length: int, batch_size: int, seed: int) -> list[BatchPlan]:
    """Every sample once, in order. The ranks take these batches whole, so none depends on how many ranks there are."""
    batches = [range(first, min(first + batch_size, length)) for first in range(0, length, batch_size)]
    return [BatchPlan(list(batch), (seed, "test"), batch[0], len(batch)) for batch in batches]
