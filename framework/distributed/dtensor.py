"""Functions that work alike on plain tensors and on DTensors, which are FSDP's sharded tensors."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed import comm
from framework.structures import Place, map_placed_tensors


def is_dtensor(value: object) -> bool:
    # Importing that module takes half a second, and no DTensor can exist until it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def local_shard(tensor: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, without copying, or a plain tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def unshard(tensor: Any) -> Tensor:
    """Gathers a DTensor into a plain tensor, which is collective. Returns a plain tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def global_norms(tensors: Sequence[Any], order: float = 2.0) -> Tensor:
    """Returns each tensor's norm over all its shards, (len(tensors),), with a single collective.

    The tensors have to be all plain, or all sharded in the same way.
    """
    shards = (each if each.numel() else each.new_zeros(1) for each in map(local_shard, tensors))
    shard_norms = torch.stack([torch.linalg.vector_norm(each, order).float() for each in shards])
    if not is_dtensor(first := tensors[0]):
        return shard_norms
    from torch.distributed.tensor import DTensor, Partial

    power, reduction = (1.0, Partial("max")) if order == math.inf else (order, Partial())
    placements = [reduction if placement.is_shard() else placement for placement in first.placements]
    return DTensor.from_local(shard_norms**power, first.device_mesh, placements).full_tensor() ** (1 / power)


def meta_like(tensor: Tensor) -> Tensor:
    """Returns a meta tensor, which has the shape and dtype of `tensor` and no values."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def scatter_state(state: Any, pattern: Callable[[Place, Tensor], Any]) -> Any:
    """Sends rank 0's `state` to every rank, and shards some of its tensors. It is collective.

    `pattern(place, tensor)` returns a DTensor to shard that tensor like, or None to broadcast it. Tensors are scattered
    one at a time, so no other rank ever holds more than one of them unsharded.
    """
    from torch.distributed.tensor import distribute_tensor

    held: dict[Place, Tensor] = {}

    def hold(place: Place, tensor: Tensor) -> Tensor:
        if pattern(place, tensor) is None:
            return tensor
        held[place] = tensor
        return meta_like(tensor)

    def scatter(place: Place, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        like = pattern(place, tensor)
        source = held.pop(place) if comm.rank() == 0 else torch.empty_like(tensor, device=like.device)
        return distribute_tensor(source.to(like.device).contiguous(), like.device_mesh, like.placements)

    return map_placed_tensors(scatter, comm.run_on_rank0(lambda: map_placed_tensors(hold, state)))
