"""Cutting a process's slice of a batch into the parts that go through the model one after another."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from framework.distributed import comm
from framework.errors import UserError
from framework.structures import Batch, ImageBatch, rounded_up


def micro_batches(batch: Batch, limit: int, pad_multiple: int = 1) -> list[tuple[Batch, float]]:
    """Parts of nearly equal size, each with its share of the slice. Every process calls this.

    All get the same number, since a forward pass may hold collectives. A part with no images is a stand-in.
    """
    length = _length(batch.images)
    count = -(-_longest_slice(batch, length) // limit)
    if count == 1:
        return [(batch, 1.0)]
    ends = [-(-length * number // count) for number in range(count + 1)]
    parts = []
    for start, end in itertools.pairwise(ends):
        share, rows = (end - start) / length, slice(start, end) if end > start else slice(1)
        images, targets = (_rows(each, rows, length, isinstance(batch.images, Tensor)) for each in batch)
        if isinstance(images, ImageBatch):
            height, width = (rounded_up(max(sides), pad_multiple) for sides in zip(*images.sizes, strict=True))
            images = ImageBatch(images.tensors[..., :height, :width], images.sizes)
        parts.append((Batch(images, targets, end - start if batch.size else 0, batch.weight * share), share))
    return parts


def _longest_slice(batch: Batch, length: int) -> int:
    """Returns the most images that any process has in this step.

    The sampler knows that, so a process waits for the others only if its batch is not the sampler's. All go by the
    sampler's figure unless none can.
    """
    is_as_planned = batch.longest > 0 and length == max(batch.size, 1)
    vote = comm.start_all_reduce_max(length, is_as_planned)
    if is_as_planned:
        return batch.longest
    longest, any_is_as_planned = vote()
    return batch.longest if any_is_as_planned else longest


def _length(images: Any) -> int:
    if isinstance(images, ImageBatch | Tensor | list):
        return len(images.sizes if isinstance(images, ImageBatch) else images)
    raise UserError(
        f"SOLVER.MICRO_BATCH cannot split images that come as a {type(images).__name__}. "
        "It takes a tensor, an ImageBatch, or a list with an entry an image."
    )


def _rows(value: Any, rows: slice, length: int, is_stacked: bool) -> Any:
    """Returns some images' part of the images or the targets. A number, such as a mixing factor, goes to every part.

    `is_stacked`: the images are one tensor, as from PyTorch's default collation, whose lists of tensors are columns.
    """
    if isinstance(value, ImageBatch):
        return ImageBatch(value.tensors[rows], value.sizes[rows])
    if isinstance(value, Tensor):
        if value.ndim and len(value) != length:
            raise UserError(
                f"SOLVER.MICRO_BATCH splits every tensor of a batch by image, but one has the shape "
                f"{tuple(value.shape)} in a batch of {length}. Give it a row for each image, with `expand` say."
            )
        return value[rows] if value.ndim else value
    if isinstance(value, Mapping):
        return {key: _rows(item, rows, length, is_stacked) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    has_columns = is_stacked and any(isinstance(item, Tensor) and item.shape[:1] == (length,) for item in value)
    if len(value) == length and not has_columns and not hasattr(value, "_make"):
        return value[rows]
    items = [_rows(item, rows, length, is_stacked) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
