"""Turning a batch's uint8 pixels into the model's input."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.runtime.log import logger
from framework.structures import ImageBatch, map_leaves

BatchTransform = Callable[[Tensor, Tensor], Tensor]  # from images and their draws


@dataclass(frozen=True, eq=False)
class PixelFormat:
    """Augments and normalises a batch's images on their device.

    `mean` and `std` are per channel, on the scale of 0 to 255. `source` names the images in a message.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    memory_format: torch.memory_format
    source: str
    transforms: Sequence[BatchTransform] = ()

    def apply(self, images: Any, draws: Sequence[Tensor] = ()) -> Any:
        """Normalises uint8 images, after `transforms` if there are `draws`. Floats are taken as normalised already."""
        if isinstance(images, Tensor):
            return self._scale(self.augment(images, draws)) if draws else self._normalise(images)
        if not isinstance(images, ImageBatch):  # views, or whatever a task's own `collate` nests them in
            return map_leaves(Tensor | ImageBatch, lambda view: self.apply(view, draws), images)
        tensors = self._normalise(images.tensors)
        for image, (height, width) in zip(tensors, images.sizes, strict=True):
            image[:, height:] = 0
            image[:, :, width:] = 0
        return ImageBatch(tensors, images.sizes)

    def draws(self, plan: BatchPlan) -> list[Tensor]:
        """Returns the random numbers that each of `transforms` gets for a batch."""
        return [plan.draws("on device", number) for number in range(len(self.transforms))]

    def augment(self, images: Tensor, draws: Sequence[Tensor]) -> Tensor:
        """Applies `transforms`, and returns floats from 0 to 255."""
        if images.is_floating_point():
            raise UserError(f"INPUT.BATCH_TRANSFORMS take uint8 images, but those of {self.source} are floats.")
        images, count = self._floats(images), images.shape[:2]
        for transform, numbers in zip(self.transforms, draws, strict=True):
            images = transform(images, numbers)
            if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[:2] != count:
                raise UserError(
                    f"Each of INPUT.BATCH_TRANSFORMS has to return a tensor ({count[0]}, {count[1]}, H, W)."
                )
        return self._floats(images)

    def _normalise(self, images: Tensor) -> Tensor:
        if images.is_floating_point():
            _warn_once_of_floats(self)
            return self._floats(images)
        return self._scale(self._floats(images))

    def _floats(self, images: Tensor) -> Tensor:
        return torch.empty_like(images, dtype=torch.float32, memory_format=self.memory_format).copy_(images)

    def _scale(self, floats: Tensor) -> Tensor:
        mean, std = _per_channel(self.mean, floats.device), _per_channel(self.std, floats.device)
        if floats.is_cpu and not floats.is_contiguous():
            # Against a whole row, the CPU's innermost loop is long enough for vector instructions.
            mean, std = (torch.empty_like(floats[:1, :, :1]).copy_(each) for each in (mean, std))
        return floats.sub_(mean).div_(std)


@functools.cache
def _warn_once_of_floats(pixel_format: PixelFormat) -> None:
    logger.warning(
        f"The images of {pixel_format.source} are floats, so they are taken as normalised already. "
        "MODEL.PIXEL_MEAN and MODEL.PIXEL_STD apply to uint8 images."
    )


@functools.cache
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns (C, 1, 1). It is cached, because making a tensor on a GPU waits for the copy."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
