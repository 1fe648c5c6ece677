"""Writing a sharded checkpoint. No process needs to see another's disk."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from framework.checkpoint.store import CheckpointStore, remove_shards
from framework.distributed import comm
from framework.distributed.dtensor import is_dtensor, meta_like
from framework.distributed.environment import placement
from framework.errors import UserError
from framework.structures import Place, map_placed_tensors
from framework.weights.checksum import add_checksum, size_and_crc
from framework.weights.sharded_folder import STATE, listed_files, shard_key
from framework.weights.torch_file import save_plain

T = TypeVar("T")


@dataclass(frozen=True)
class Written:
    """Describes a sharded checkpoint that is on the disk.

    Attributes:
        own_files: the files that this process has to upload. Rank 0 takes all that it can see.
        waits: it is spread over several disks and some host is still uploading another, so its upload is put off.
    """

    folder: Path
    own_files: list[str]
    waits: bool = False


def save_sharded(
    store: CheckpointStore, checkpoint: dict[str, Any], keep: int, process_group: Any, is_busy: Callable[[], bool]
) -> Written:
    """Writes each rank's shards and then state.pth, and deletes all but the newest `keep`. It is collective."""
    from framework.weights.dcp import write_shards

    def on_all_ranks(function: Callable[[], T]) -> list[T]:
        """Calls `function` on every rank, and returns all the results. If one rank fails, all raise."""
        outcomes: list[Any] = [None] * comm.world_size()
        try:
            outcome: object = function()
        except Exception as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, process_group)
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            raise errors[0]
        return outcomes

    def own_files() -> dict[str, tuple[int, int]]:
        files = [*shards.glob(f"__{rank}_*"), *([shards / ".metadata"] if rank == 0 else [])]
        return {f"{shards.name}/{file.name}": size_and_crc(file) for file in files}

    def commit() -> tuple[list[int], list[str]]:
        if rank != 0:
            return [], []
        listing = {name: entry for files in by_rank for name, entry in files.items()}
        save_plain(state | {"shards": listing}, folder / STATE, add_checksum)
        return list(store.paths())[-keep:], [name for name in listing if not (folder / name).exists()]

    rank, folder = comm.rank(), store.path_of(checkpoint["training"]["iter"], is_sharded=True)
    # A step is saved again after its evaluation, and the first save has to stay intact until the second is.
    shards = folder / on_all_ranks(lambda: f"shards_{secrets.token_hex(4)}")[0]
    state, tensors = _split_off_shards(checkpoint)
    write_shards(tensors, shards, process_group)
    by_rank = on_all_ranks(own_files)
    kept, unseen = on_all_ranks(commit)[0]
    if placement().local_rank == 0 or rank == 0:
        store.keep_only(kept, folder)
        remove_shards(folder, keep=shards)
    own = visible_files(folder) if rank == 0 else [name for name in by_rank[rank] if name in unseen]
    return Written(folder, own, waits=bool(unseen) and any(on_all_ranks(is_busy)))


def visible_files(folder: Path) -> list[str]:
    return [name for name in (*listed_files(folder / STATE), STATE) if (folder / name).exists()]


def _split_off_shards(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the checkpoint with meta tensors in place of its shards, and those shards by key.

    The model's buffers count as shards too, so that PyTorch's own tools find the whole model among them.
    """
    tensors: dict[str, Tensor] = {}

    def take(place: Place, tensor: Tensor) -> Tensor:
        if not (is_dtensor(tensor) or (place[0] == "model" and comm.rank() == 0)):
            return tensor
        if tensors.setdefault(shard_key(place), tensor) is not tensor:
            raise UserError(f"Two tensors of the run's state are both called {shard_key(place)}. Rename one.")
        return meta_like(tensor)

    return map_placed_tensors(take, checkpoint), tensors
