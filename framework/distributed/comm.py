"""Collectives over the process group. With one process, each is a plain call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.errors import UserError

T = TypeVar("T")


_is_dummy_batch = False


def set_dummy_batch(is_dummy: bool) -> None:
    """Notes whether this rank is running a dummy batch, whose image has to stay out of what the ranks share."""
    global _is_dummy_batch
    _is_dummy_batch = is_dummy


def is_dummy_batch() -> bool:
    return _is_dummy_batch


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if is_joined() else 1


def all_reduce(tensor: Tensor, op: Literal["sum", "mean", "max", "min"] = "sum") -> Tensor:
    """Returns a new tensor, reduced element-wise over ranks. It has no gradient."""
    if op not in ("sum", "mean", "max", "min"):
        raise ValueError(f"all_reduce's op is sum, mean, max or min, not {op!r}.")
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    if world_size() > 1:
        dist.all_reduce(result, getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper()))
    return result / world_size() if op == "mean" else result


def broadcast(value: T, src: int = 0) -> T:
    """Returns the value of rank `src`: a tensor with the same shape on every rank, or any object that pickles."""
    if world_size() == 1:
        return value
    if isinstance(value, Tensor):
        result: Any = value.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(result, src)
        return result
    holder = [value]
    dist.broadcast_object_list(holder, src)
    return holder[0]


def all_gather(tensor: Tensor) -> Tensor:
    """Concatenates every rank's (N, ...) tensor, in the order of the ranks. N may differ between them.

    Gradients flow back to the rank that each row came from, so every rank has to use the result in its loss. A rank
    that is running a dummy batch adds no rows.
    """
    if world_size() == 1:
        return tensor
    return _AllGather.apply(tensor[:0] if _is_dummy_batch else tensor)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        counts = all_reduce_max(*(len(tensor) if each == rank() else 0 for each in range(world_size())))
        ctx.rows = slice(sum(counts[: rank()]), sum(counts[: rank() + 1]))
        padded = tensor.new_zeros(max(*counts, 1), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient)[ctx.rows]


def all_gather_object(value: T) -> list[T]:
    """Returns every rank's value, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_object(value: T) -> list[T]:
    """Returns every rank's value on rank 0, and an empty list elsewhere."""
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
    """Overwrites the tensors with rank 0's, in place."""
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
