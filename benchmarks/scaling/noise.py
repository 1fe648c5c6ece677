"""A large dataset that costs nothing to load."""

import torch
from torch import Tensor

from framework import DATASETS


@DATASETS.register("noise")
class Noise:
    classes = tuple(map(str, range(1000)))

    def __init__(self, size: int) -> None:
        self.image = torch.randint(256, (3, size, size), dtype=torch.uint8)

    def __len__(self) -> int:
        return 120_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.image, index % 1000
