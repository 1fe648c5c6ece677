"""Saves and loads `torch.save` files that hold only tensors and plain values, and so can run no code."""

import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from framework.errors import UserError, some_of
from framework.io.files import atomic_write


def load_plain(path: Path, mmap: bool = False) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # what a damaged file raises depends on the byte at which it goes wrong
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed:
            raise UserError(
                f"{path} holds a Python object ({needed[1]}), and loading that could run any code. If you trust "
                "the file, open it yourself and save its state dict alone: torch.save(model.state_dict(), path)."
            ) from None
        raise UserError(
            f"{path} is damaged, or is not in torch.save's default format ({type(error).__name__}). "
            "TorchScript and other pickle protocols cannot be read without running code."
        ) from None


def save_plain(content: dict[str, Any], path: Path, finish: Callable[[Path], None] = lambda partial: None) -> None:
    """Saves atomically, and refuses content that `load_plain` could not load.

    `finish` is called with the temporary file before that is renamed.
    """
    with atomic_write(path) as partial:
        try:
            with partial.open("wb") as file:
                torch.save(content, file)
        except RuntimeError as error:
            # torch's writer fails again as it closes, which hides a full disk.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UserError(
                f"{path} could not be loaded again: a state_dict() returned {some_of(objects)}. State may hold "
                "tensors, Python numbers, strings, lists and dicts."
            )
        finish(partial)


def check_format(content: Mapping[str, Any], newest: int, path: Path | str) -> None:
    """Refuses a file whose format is newer than `newest`."""
    version = content.get("format")
    if isinstance(version, int) and version > newest:
        raise UserError(f"{path} has format {version}, and this Visionrig reads up to {newest}. Upgrade Visionrig.")
