"""Tensors of which each process holds a slice, as a model's weights are under fsdp."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed import comm
from framework.structures import Place, map_placed_tensors


def is_dtensor(value: object) -> bool:
    # Importing that module takes half a second, and without it there is no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def local_shard(tensor: Any) -> Tensor:
    """This process's values, not copied."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def unshard(tensor: Any) -> Tensor:
    """Every process calls this."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def global_norms(tensors: Sequence[Any], order: float = 2.0) -> Tensor:
    """Each whole tensor's norm, by one collective for all. They are all sharded alike, or none is."""
    slices = (each if each.numel() else each.new_zeros(1) for each in map(local_shard, tensors))
    of_slices = torch.stack([torch.linalg.vector_norm(each, order).float() for each in slices])
    if not is_dtensor(first := tensors[0]):
        return of_slices
    from torch.distributed.tensor import DTensor, Partial

    power, joined = (1.0, Partial("max")) if order == math.inf else (order, Partial())
    placements = [joined if placement.is_dtensor() else placement for placement in first.placements]
    return DTensor.from_local(of_slices**power, first.device_mesh, placements).full_tensor() ** (1 / power)


def meta_like(tensor: Tensor) -> Tensor:
    """A tensor's shape and type, with no values."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def scatter_state(state: Any, pattern: Callable[[Place, Tensor], Any]) -> Any:
    """Rank 0's `state` on every process. A tensor for which `pattern` gives a sharded one arrives sharded like that.

    Those go one at a time, so no other process ever holds more than one of them whole.
    """
    from torch.distributed.tensor import distribute_tensor

    held: dict[Place, Tensor] = {}

    def hold(place: Place, tensor: Tensor) -> Tensor:
        if pattern(place, tensor) is None:
            return tensor
        held[place] = tensor
        return meta_like(tensor)

    def deal(place: Place, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        like = pattern(place, tensor)
        source = held.pop(place) if comm.rank() == 0 else torch.empty_like(tensor, device=like.device)
        return distribute_tensor(source.to(like.device).contiguous(), like.device_mesh, like.placements)

    return map_placed_tensors(deal, comm.run_on_rank0(lambda: map_placed_tensors(hold, state)))
