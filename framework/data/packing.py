"""Many small tensors in one buffer, which crosses to another process or to a GPU in one piece."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.structures import map_leaves, map_tensors, rounded_up

_ALIGNMENT = 64  # bytes: enough for every type, and for vector loads


@dataclass(frozen=True)
class _Slot:
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def within(self, buffer: Tensor) -> Tensor:
        end = self.start + math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.start : end].view(self.dtype).view(self.shape)


def pack(value: Any, allocate: Callable[[int], Tensor]) -> tuple[Tensor, Any]:
    """A buffer of bytes from `allocate`, and the layout: `value`, with slots in place of its plain CPU tensors."""
    contents: list[tuple[_Slot, Tensor]] = []
    end = 0

    def slot(tensor: Tensor) -> Any:
        nonlocal end
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor
        contents.append((_Slot(end, tuple(tensor.shape), tensor.dtype), tensor))
        end += rounded_up(tensor.nbytes, _ALIGNMENT)
        return contents[-1][0]

    layout = map_tensors(slot, value)
    buffer = allocate(max(end, _ALIGNMENT))
    for place, tensor in contents:
        place.within(buffer).copy_(tensor)
    return buffer, layout


def unpack(buffer: Tensor, layout: Any) -> Any:
    """What was packed, on the device that `buffer` is on now.

    As copies: torch.save refuses views of several types, and changing one view makes autograd refuse the others.
    """
    return map_leaves(_Slot, lambda slot: slot.within(buffer).clone(), layout)
