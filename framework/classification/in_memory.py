"""The base class of small datasets that are held as two tensors."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework import UserError


class InMemory:
    """Holds uint8 (N, C, H, W) `images` and (N,) `labels`. `source` names their file in messages."""

    def __init__(self, images: NDArray[np.uint8], labels: NDArray[Any], classes: Sequence[str], source: Path) -> None:
        if len(images) != len(labels):
            raise UserError(f"{source}: there are {len(images):,} images, but {len(labels):,} labels.")
        if len(wrong := labels[(labels < 0) | (labels >= len(classes))]):
            raise UserError(f"{source} has the label {wrong[0]}, but its classes run from 0 to {len(classes) - 1}.")
        self.images = torch.from_numpy(np.require(images, requirements=["C", "W"]))
        self.labels = torch.from_numpy(labels.astype(np.int64))
        self.classes = list(classes)
        digest = hashlib.sha256(self.images.numpy().data)
        digest.update(self.labels.numpy().data)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index].clone(), int(self.labels[index])  # a transform may work in place

    def labels_of(self, index: int) -> list[int]:
        return [int(self.labels[index])]

    def get_batch(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(np.array(indices))
        return self.images.index_select(0, rows), self.labels.index_select(0, rows)
