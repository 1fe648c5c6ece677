"""The image cache: decoded images in one memory-mapped file, which the processes of a host share.

The file holds a digest of its sources, then each image's (height, width, channels) as int32, and then the pixels. An
image that is not in it has a shape of zeros, and is read from its own file, with whatever error that gives.
"""

import hashlib
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.annotations.packs import Member
from framework.data.images.decoder import Decoder
from framework.data.images.image_file import ImageFile
from framework.runtime.shared_memory import new_tensor

FORMAT = 1
DIGEST_BYTES = 32
SHAPE_TYPE = np.dtype("<i4")
_LARGE_BYTES = 2**22  # of an image, from which a crop is likely to read only a small part


def pixels_start(images: int) -> int:
    return DIGEST_BYTES + 3 * SHAPE_TYPE.itemsize * images


def read_shapes(content: Any, images: int) -> NDArray[np.int64]:
    return np.frombuffer(content, SHAPE_TYPE, 3 * images, DIGEST_BYTES).reshape(-1, 3).astype(np.int64)


def key_of(file: ImageFile | None) -> int:
    """Returns the number by which the cache knows a file. A dataset may give it at any index."""
    name = file and (file.path.content_hash if isinstance(file.path, Member) else str(file.path), file.recorded_size)
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest(), signed=True)


class ImageCache:
    """Maps a cache's file. It raises an OSError or a ValueError unless that is intact, and has this `digest`.

    Args:
        keys: `key_of` each of the dataset's images.
        decoder: the one whose results it holds.
    """

    def __init__(self, file: Path, digest: bytes, keys: NDArray[np.int64], decoder: Decoder) -> None:
        self._arguments, self.decoder = (file, digest, keys, decoder), decoder
        self._descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._bytes, self._shapes = np.frombuffer(content, np.uint8), read_shapes(content, len(keys))
        self._starts = pixels_start(len(keys)) + np.append(0, self._shapes.prod(1).cumsum())
        self._keys, self._indices = np.unique(keys, return_index=True)
        if content[:DIGEST_BYTES] != digest or self._starts[-1] != len(content):
            raise ValueError(f"{file} has changed while it was in use. Start the run again.")
        if os.access(file, os.W_OK):
            os.utime(file)  # one that is in use is not dropped

    def __reduce__(self) -> tuple[Any, ...]:
        """Has a worker that is not forked map the file for itself."""
        return ImageCache, self._arguments

    def image(self, file: ImageFile) -> Tensor | None:
        """Returns uint8 (C, H, W), or None if it is not here. It is a copy, since a transform may work in place."""
        key = key_of(file)
        place = min(int(self._keys.searchsorted(key)), len(self._keys) - 1)
        pixels = self._pixels(index := self._indices[place])
        if self._keys[place] != key or not pixels.size:
            return None
        if pixels.size < _LARGE_BYTES:
            return torch.from_numpy(pixels.copy()).permute(2, 0, 1)
        # A private mapping is copied page by page, and only where it is written to.
        start, skipped = int(self._starts[index]), int(self._starts[index]) % mmap.ALLOCATIONGRANULARITY
        content = mmap.mmap(self._descriptor, skipped + pixels.size, access=mmap.ACCESS_COPY, offset=start - skipped)
        return torch.frombuffer(content, dtype=torch.uint8, offset=skipped).view(pixels.shape).permute(2, 0, 1)

    def batch(self, indices: Sequence[int]) -> Tensor | None:
        """Returns some of the dataset's images as uint8 (N, C, H, W), if they are all here and of one size."""
        shapes = self._shapes[indices]
        if not shapes.all() or (shapes != shapes[0]).any():
            return None
        batch = new_tensor(len(indices), *shapes[0].tolist(), dtype=torch.uint8)
        np.stack([self._pixels(index) for index in indices], out=batch.numpy())
        return batch.permute(0, 3, 1, 2)

    def _pixels(self, index: int) -> NDArray[np.uint8]:
        return self._bytes[self._starts[index] : self._starts[index + 1]].reshape(self._shapes[index])
