"""Turning a batch's uint8 pixels into the model's input."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.log import logger
from framework.structures import ImageBatch


@dataclass(frozen=True, eq=False)
class PixelFormat:
    """`mean` and `std` are per channel, on the scale of 0 to 255. `source` names the images in a message."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    memory_format: torch.memory_format
    source: str

    def apply(self, images: Tensor | ImageBatch) -> Tensor | ImageBatch:
        """Normalises uint8 images. Float images are taken as normalised already."""
        if isinstance(images, Tensor):
            return self._normalised(images)
        tensors = self._normalised(images.tensors)
        for image, (height, width) in zip(tensors, images.sizes, strict=True):
            image[:, height:] = 0
            image[:, :, width:] = 0
        return ImageBatch(tensors, images.sizes)

    def _normalised(self, images: Tensor) -> Tensor:
        floats = torch.empty_like(images, dtype=torch.float32, memory_format=self.memory_format).copy_(images)
        if images.is_floating_point():
            _warn_once_of_floats(self)
            return floats
        return floats.sub_(_per_channel(self.mean, images.device)).div_(_per_channel(self.std, images.device))


@functools.cache
def _warn_once_of_floats(pixel_format: PixelFormat) -> None:
    logger.warning(
        f"The images of {pixel_format.source} are floats, so they are taken as normalised already. "
        "MODEL.PIXEL_MEAN and MODEL.PIXEL_STD apply to uint8 images."
    )


@functools.cache
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, because making a tensor on a GPU waits for the copy."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
