"""The size at which a model sees an image: changing it, and noticing where it is too small."""

import math
import threading

import torch

from framework.data.build import make_test_mapper
from framework.data.images.convert import size_of
from framework.errors import UserError
from framework.runtime.log import logger
from framework.workbench.trained import Trained

Size = tuple[int, int]

_LEAST_SIZE, _MOST_SIZE, _LEAST_TILE = 8, 8192, 32
_COCO_PHOTO = (480, 640)  # stands for the training images of weights that do not record theirs
_FAR_MORE = 2.5  # times the training images' shrinking
_MOST_WARNINGS = 5


def check_sizes(size: int | None, tile: int | None) -> None:
    if size is not None and not _LEAST_SIZE <= size <= _MOST_SIZE:
        raise UserError(f"--size is a short side from {_LEAST_SIZE} to {_MOST_SIZE:,} pixels, not {size}.")
    if tile is not None and tile < _LEAST_TILE:
        raise UserError(f"--tile is a tile's side, of at least {_LEAST_TILE} pixels, such as 640, not {tile}.")


class ShrinkingCheck:
    """Warns of images that are shrunk far more than the training images were, once for each of a few sizes."""

    def __init__(self, trained: Trained) -> None:
        self._trained, self._lock = trained, threading.Lock()
        self._usual_size = trained.image_size or _COCO_PHOTO
        self._usual: float | None = None
        self._warned: set[Size] = set()

    def check(self, name: str, size: Size, input_size: Size) -> None:
        """Takes an image's (height, width) before and after the transforms. Any thread may call it."""
        if (factor := _shrinking(size, input_size)) <= _FAR_MORE:
            return
        with self._lock:
            self._usual = self._usual or self._measure_usual()
            if factor <= _FAR_MORE * self._usual or size in self._warned or len(self._warned) == _MOST_WARNINGS:
                return
            self._warned.add(size)
        usual = f", and the training images {self._usual:.1f} times" if self._trained.image_size else ""
        logger.warning(
            f"{name} has {size[1]}x{size[0]} pixels. It is shrunk {factor:.1f} times for the model{usual}, so small "
            f"objects may be missed. To see them, add --tile {min(self._usual_size)}"
        )

    def _measure_usual(self) -> float:
        cfg = self._trained.cfg
        blank = torch.zeros(len(cfg.MODEL.PIXEL_MEAN), *self._usual_size, dtype=torch.uint8)
        image, _ = make_test_mapper(cfg, self._trained.task, "predict").map_image(blank)
        return max(_shrinking(self._usual_size, size_of(image)), 1)


def _shrinking(size: Size, input_size: Size) -> float:
    return math.sqrt(math.prod(size) / math.prod(input_size))
