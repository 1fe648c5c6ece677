"""MNIST, from its IDX files."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framework import DATASETS, UserError

from .in_memory import InMemory

_MAX_BYTES = 2**31  # EMNIST's largest file has a quarter of that
_FOLDERS = (".", "MNIST/raw", "raw")
_PREFIXES = {"train": "train", "test": "t10k"}


def _is_mnist(root: Path, layout: str) -> bool:
    return any(any((root / folder).glob("*-ubyte*")) for folder in _FOLDERS)


@DATASETS.register("mnist", recognises=_is_mnist, alternative_to="classification", validation_split="test")
class Mnist(InMemory):
    """The `train` or `test` split of MNIST's IDX files, plain or gzipped, in the folder or in its MNIST/raw."""

    def __init__(self, root: Path, split: str = "train") -> None:
        if split not in _PREFIXES:
            raise UserError(f"MNIST has the splits train and test, and no {split!r}.")
        images, labels = (_find(root, f"{_PREFIXES[split]}-{name}-ubyte") for name in ("images-idx3", "labels-idx1"))
        super().__init__(_read_idx(images, 3)[:, None], _read_idx(labels, 1), list(map(str, range(10))), labels)


def _find(root: Path, name: str) -> Path:
    """Finds a file. Archive tools leave `train-images.idx3-ubyte`, or put it into a folder of its own name."""
    pattern = re.compile(name.replace("-idx", "[-.]idx") + r"(\.gz)?", re.IGNORECASE)
    for folder in _FOLDERS:
        for path in sorted([*(root / folder).glob("*"), *(root / folder).glob("*ubyte/*")]):
            if pattern.fullmatch(path.name) and path.is_file():
                return path
    raise UserError(
        f"There is no {name} or {name}.gz in {root}, or in its MNIST/raw. "
        "--data names another folder, and `visionrig download mnist` fetches the files."
    )


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            kind, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if kind != 0x800 + dimensions:
                raise ValueError(f"it does not start as one with {dimensions} dimensions of bytes does")
            if (size := math.prod(shape)) > _MAX_BYTES:
                raise ValueError(f"it declares {size:,} bytes, and the limit is {_MAX_BYTES:,}")
            content = file.read(size + 1)
            if len(content) != size:
                raise ValueError(f"it holds {'more' if len(content) > size else 'fewer'} than its {size:,} bytes")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read as an IDX file: {error}. Fetch it again. It is named .gz only if it is gzipped."
        ) from None
    return np.frombuffer(content, np.uint8).reshape(shape)
