"""Many small tensors in one buffer, which crosses to another process and on to a GPU in one piece."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.structures import Batch, map_leaves, round_up

_ALIGNMENT = 64  # bytes: enough for every type, and for vector loads


class Packed(NamedTuple):
    """A buffer of bytes, and its layout: the value that was packed, with slots in place of its plain CPU tensors."""

    buffer: Tensor
    layout: Any


@dataclass(frozen=True)
class _Slot:
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def within(self, buffer: Tensor) -> Tensor:
        end = self.start + math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.start : end].view(self.dtype).view(self.shape)

    def read(self, buffer: Tensor) -> Tensor:
        # A copy: torch.save refuses views of several types, and changing one view makes autograd refuse the others.
        return self.within(buffer).clone()


@dataclass(frozen=True)
class _MaskSlots:
    """uint8 (N, H, W) masks, of which only the rectangle around each object is stored.

    `crops` has each rectangle's slot, and the offset of its first pixel among all the masks' pixels.
    """

    shape: tuple[int, ...]
    crops: list[tuple[_Slot, int]]

    def read(self, buffer: Tensor) -> Tensor:
        # NumPy's zeros are not written until they are used.
        masks = torch.from_numpy(np.zeros(self.shape, np.uint8)) if buffer.is_cpu else buffer.new_zeros(self.shape)
        for slot, offset in self.crops:
            stored = buffer.as_strided(slot.shape, (slot.shape[1], 1), slot.start)
            masks.as_strided(slot.shape, (self.shape[2], 1), offset).copy_(stored)
        return masks


class _Planner:
    """Gives each tensor of a value its place in the buffer."""

    def __init__(self) -> None:
        self.contents: list[tuple[_Slot, Tensor]] = []
        self.size = 0

    def layout(self, value: Any, key: Any = None) -> Any:
        if isinstance(value, Mapping):
            return {name: self.layout(item, name) for name, item in value.items()}
        if not isinstance(value, Tensor):
            return map_leaves(Tensor | Mapping, self.layout, value)
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or value.requires_grad:
            return value
        are_masks = str(key).endswith("masks") and value.dtype == torch.uint8 and value.ndim == 3 and value.numel()
        return self._mask_slots(value) if are_masks else self._slot(value)

    def _slot(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self.size, tuple(tensor.shape), tensor.dtype)
        self.contents.append((slot, tensor))
        self.size += round_up(tensor.nbytes, _ALIGNMENT)
        return slot

    def _mask_slots(self, masks: Tensor) -> _MaskSlots:
        _, height, width = masks.shape
        crops = []
        for number, mask in enumerate(masks.numpy()):
            if rows := _nonzero_span(mask.max(1)):
                columns = _nonzero_span(mask[rows].max(0))
                offset = (number * height + rows.start) * width + columns.start
                crops.append((self._slot(masks[number, rows, columns]), offset))
        return _MaskSlots(tuple(masks.shape), crops)


def pack(value: Any, allocate: Callable[[int], Tensor]) -> Packed:
    """Copies the tensors in `value`'s dicts, lists and tuples into one buffer of bytes from `allocate`."""
    planner = _Planner()
    layout = planner.layout(value)
    buffer = allocate(max(planner.size, _ALIGNMENT))
    for slot, tensor in planner.contents:
        slot.within(buffer).copy_(tensor)
    return Packed(buffer, layout)


def unpack(buffer: Tensor, layout: Any) -> Any:
    """Returns what was packed, as new tensors on the device that `buffer` is on now."""
    return map_leaves(_Slot | _MaskSlots, lambda slot: slot.read(buffer), layout)


def unpack_targets(batch: Batch) -> Batch:
    """Returns the batch with plain targets, if they are still as a worker packed them."""
    if not isinstance(batch.targets, Packed):
        return batch
    return batch.map_streams(lambda each: each.holding(each.images, unpack(*each.targets)))


def _nonzero_span(values: NDArray[np.uint8]) -> Any:
    """Returns the slice from the first value that is not 0 to the last, or None if all are 0."""
    places = np.flatnonzero(values)
    return slice(int(places[0]), int(places[-1]) + 1) if len(places) else None
