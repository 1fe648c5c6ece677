"""The packed index that a dataset's reader produces.

It is a few flat arrays. A list of Python objects would be copied, page by page, into every forked worker,
because reading an object writes its reference count.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class PackedPaths:
    """File names in one buffer."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [os.fsencode(name) for name in names]
        self.buffer = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, position: int) -> str:
        position = range(len(self))[position]
        return os.fsdecode(self.buffer[self._starts[position] : self._starts[position + 1]])


@dataclass(frozen=True)
class Index:
    """N images and their M objects.

    Attributes:
        folder: what `files` are relative to.
        sizes: (N, 2), each image's height and width as recorded, or zeros.
        starts: (N + 1,). Image i has objects `starts[i]` up to `starts[i + 1]`, in the order of the source.
        category_ids: (M,), the source's own ids.
        categories: the name of each id that the source declares.
    """

    folder: Path
    files: PackedPaths
    sizes: NDArray[np.int32]
    starts: NDArray[np.int64]
    category_ids: NDArray[np.int64]
    categories: dict[int, str]

    def __len__(self) -> int:
        return len(self.files)

    def path(self, position: int) -> Path:
        return self.folder / self.files[position]

    def size(self, position: int) -> tuple[int, int] | None:
        height, width = self.sizes[position].tolist()
        return (height, width) if height and width else None
