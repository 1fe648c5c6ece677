"""The collectives that plugins may use. With one process, each is a plain call. Every process has to make each call."""

from framework.distributed.comm import (
    all_gather,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    is_dummy_batch,
    rank,
    run_on_rank0,
    world_size,
)

__all__ = [
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "is_dummy_batch",
    "rank",
    "run_on_rank0",
    "world_size",
]
