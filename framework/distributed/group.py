"""The process group. With one process, each collective here is a plain call."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.distributed.environment import RENDEZVOUS, Placement, placement
from framework.errors import UserError

T = TypeVar("T")


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _is_joined() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the launcher's group, unless there is none or the caller has joined it already."""
    here = placement()
    if here.world_size == 1 or _is_joined():
        yield
        return
    # Flags and figures go over gloo on GPUs too, so that sharing one does not wait for the device.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=_store(here), rank=here.rank, world_size=here.world_size)
    yield
    # Not on failure: the others would report a lost connection before this process has printed the cause.
    barrier()
    dist.destroy_process_group()


def _store(here: Placement) -> dist.Store:
    store, _, _ = next(dist.rendezvous(os.environ.get(RENDEZVOUS, "env://"), here.rank, here.world_size))
    # torchrun's own store outlives a restart, with the addresses of the dead in it. Each node counts its restarts
    # by itself, so the count tells the attempts apart only where there is one node.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if here.local_world_size == here.world_size else ""
    return dist.PrefixStore(f"visionrig{attempt}", store)


def all_gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if rank() == 0 else None
    dist.gather_object(value, values, dst=0)
    return values or []


def largest(*numbers: int) -> Sequence[int]:
    """Of each of the numbers, the largest that any rank has."""
    if world_size() == 1:
        return numbers
    votes = torch.tensor(numbers, dtype=torch.int64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX)
    return votes.tolist()


def barrier() -> None:
    largest(0)


def from_main(function: Callable[[], T]) -> T:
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
