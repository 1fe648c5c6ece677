"""The process group. With one process, each collective here is a plain call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.errors import UserError

T = TypeVar("T")


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if is_joined() else 1


def all_gather_object(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_object(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if rank() == 0 else None
    dist.gather_object(value, values, dst=0)
    return values or []


def is_gpu_only() -> bool:
    """Tells whether the group's backend carries GPU tensors alone."""
    return dist.get_backend() in ("nccl", "smddp")


def all_reduce_max(*numbers: int) -> Sequence[int]:
    """Returns the element-wise maximum over ranks."""
    return start_all_reduce_max(*numbers)()


def start_all_reduce_max(*numbers: int) -> Callable[[], Sequence[int]]:
    """Starts `all_reduce_max` without waiting, and returns a function that waits for its result.

    Every process has to start it, but only those that need the result have to ask for it.
    """
    if world_size() == 1:
        return lambda: numbers
    values = torch.tensor(numbers, dtype=torch.int64)
    wait: Callable[[], object]
    if is_gpu_only() and torch.cuda.is_available():
        on_gpu = values.pin_memory().to("cuda", non_blocking=True)
        dist.all_reduce(on_gpu, dist.ReduceOp.MAX)  # only queues it
        values = on_gpu.to("cpu", non_blocking=True)
        wait = functools.partial(_wait_for, torch.cuda.current_stream().record_event())
    else:
        wait = dist.all_reduce(values, dist.ReduceOp.MAX, async_op=True).wait

    def result() -> Sequence[int]:
        wait()
        return values.tolist()

    return result


def _wait_for(event: torch.cuda.Event) -> None:
    if not event.query():
        event.synchronize()


def barrier() -> None:
    all_reduce_max(0)


def run_on_rank0(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone. Every rank returns its result, or raises its UserError."""
    if world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [function()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def broadcast_buffers(model: nn.Module) -> None:
    """Gives every rank the buffers of rank 0, such as BatchNorm's statistics. Those are the ones that are saved."""
    broadcast_tensors(model.buffers())


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrites them with rank 0's."""
    if world_size() == 1:
        return
    by_kind: dict[object, list[Tensor]] = {}
    for buffer in tensors:
        by_kind.setdefault((buffer.dtype, buffer.device), []).append(buffer)
    for buffers in by_kind.values():
        packed = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(packed, src=0)
        for buffer, values in zip(buffers, packed.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(values.view(buffer.shape))
