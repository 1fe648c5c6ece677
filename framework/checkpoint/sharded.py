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
    """`own_files` are those that this process has to upload: on rank 0 all that it sees, and elsewhere the rest.

    Hosts have to upload the same checkpoint. So one that is on several disks `waits` while any is busy with another.
    """

    folder: Path
    own_files: list[str]
    waits: bool = False


def save_sharded(
    store: CheckpointStore, checkpoint: dict[str, Any], keep: int, process_group: Any, is_busy: Callable[[], bool]
) -> Written:
    """Every process calls this."""
    from framework.weights.dcp import write_shards

    def together(function: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all do, and none is left waiting."""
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
    # A step is saved again after its evaluation, and the first save has to stay whole until the second is.
    shards = folder / together(lambda: f"shards_{secrets.token_hex(4)}")[0]
    state, tensors = _taken_apart(checkpoint)
    write_shards(tensors, shards, process_group)
    by_rank = together(own_files)
    kept, unseen = together(commit)[0]
    if placement().local_rank == 0 or rank == 0:
        store.keep_only(kept, folder)
        remove_shards(folder, keep=shards)
    own = visible_files(folder) if rank == 0 else [name for name in by_rank[rank] if name in unseen]
    return Written(folder, own, waits=bool(unseen) and any(together(is_busy)))


def visible_files(folder: Path) -> list[str]:
    return [name for name in (*listed_files(folder / STATE), STATE) if (folder / name).exists()]


def _taken_apart(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model's buffers go among the shards too, so that PyTorch's own tools find the whole model there."""
    tensors: dict[str, Tensor] = {}

    def take(place: Place, tensor: Tensor) -> Tensor:
        if not (is_dtensor(tensor) or (place[0] == "model" and comm.rank() == 0)):
            return tensor
        if tensors.setdefault(shard_key(place), tensor) is not tensor:
            raise UserError(f"Two tensors of the run's state are both called {shard_key(place)}. Rename one.")
        return meta_like(tensor)

    return map_placed_tensors(take, checkpoint), tensors
