"""Reads a sharded checkpoint: a folder with the shards, and with state.pth, which is written last.

state.pth is the checkpoint with a meta tensor in place of each tensor that is in the shards. Under `shards` it lists
their files, each with its size and CRC.
"""

from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from framework.errors import UserError
from framework.structures import Place, map_placed_tensors
from framework.weights.torch_file import load_plain

STATE = "state.pth"

Listing = dict[str, tuple[int, int]]


def shard_key(place: Place) -> str:
    return ".".join(map(str, place))


def listed_files(state_file: Path) -> Listing:
    """Returns the size and CRC of each shard file that state.pth lists, by its path inside the checkpoint."""
    content = load_plain(state_file, mmap=True)
    listing = content.get("shards") if isinstance(content, dict) else None
    paths = [PurePosixPath(name) for name in listing or ()]
    if not paths or any(path.is_absolute() or len(path.parts) != 2 or ".." in path.parts for path in paths):
        raise UserError(f"{state_file} is not a sharded checkpoint's.")
    return dict(listing or {})


def read_folder(folder: Path, parts: tuple[str, ...] = ("model", "training")) -> dict[str, Any]:
    """Returns the checkpoint, with the tensors under `parts` unsharded. Its key `sharded` holds their places."""
    from framework.weights.dcp import read_shards

    shards = folder / PurePosixPath(next(iter(listed_files(folder / STATE)))).parent
    tensors: dict[Place, Tensor] = {}

    def allocate(place: Place, tensor: Tensor) -> Tensor:
        if tensor.is_meta and place[0] in parts:
            return tensors.setdefault(place, torch.empty_like(tensor, device="cpu"))
        return tensor

    checkpoint = map_placed_tensors(allocate, load_plain(folder / STATE))
    read_shards({shard_key(place): tensor for place, tensor in tensors.items()}, shards)
    return checkpoint | {"sharded": set(tensors)}
