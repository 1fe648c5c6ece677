"""Gradient accumulation: cutting a rank's batch into micro-batches that go through the model one after another."""

import functools
import itertools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from framework.distributed import comm
from framework.errors import UserError
from framework.structures import Batch
from framework.tasks.collate import count_images, select_rows

Splitter = Callable[[Any, Any, slice], tuple[Any, Any]]  # a task's `split`


def micro_batches(batch: Batch, limit: int, split: Splitter = select_rows) -> list[tuple[Batch, float]]:
    """Returns micro-batches of nearly equal size, each with its share of the rank's batch. It is collective.

    All ranks get the same number, since a forward pass may hold collectives. One with no images is a dummy batch.
    """
    length = count_images(batch.images)
    count = -(-_largest_batch(batch, length) // limit)
    if count == 1:
        return [(batch, 1.0)]
    ends = [-(-length * number // count) for number in range(count + 1)]
    parts = []
    for start, end in itertools.pairwise(ends):
        cut = functools.partial(_take_share, split, Fraction(start, length), Fraction(end, length))
        parts.append((batch.map_streams(cut), (end - start) / length))
    return parts


def _take_share(split: Splitter, start: Fraction, end: Fraction, batch: Batch) -> Batch:
    """Returns the rows between two fractions of a batch's length or, if there are none, a dummy batch."""
    length = count_images(batch.images)
    if (start * length).denominator > 1 or (end * length).denominator > 1:
        raise UserError(
            f"SOLVER.MICRO_BATCH cannot cut a stream's {length} images as it cuts the main batch, at {end}."
        )
    first, last = int(start * length), int(end * length)
    images, targets = split(batch.images, batch.targets, slice(first, last) if last > first else slice(1))
    return Batch(images, targets, last - first if batch.size else 0, batch.weight * ((last - first) / length))


def _largest_batch(batch: Batch, length: int) -> int:
    """Returns the most images that any rank has in this step.

    The sampler knows that, so a rank waits for the others only if its batch is not the sampler's. All go by the
    sampler's figure unless none can.
    """
    is_as_planned = batch.longest > 0 and length == max(batch.size, 1)
    vote = comm.start_all_reduce_max(length, is_as_planned)
    if is_as_planned:
        return batch.longest
    longest, any_is_as_planned = vote()
    return batch.longest if any_is_as_planned else longest
