"""Converting the images that datasets and transforms return to tensors."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from framework.annotations.tones import Tones
from framework.data.images.image_file import as_image_file
from framework.errors import UserError


def pixels_of(image: Image.Image, channels: int, tones: Tones) -> torch.Tensor:
    """Returns uint8 (C, H, W), channels-last in memory."""
    pixels = np.array(tones.convert(image, "L" if channels == 1 else "RGB"))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def as_tensor(image: Any, channels: int, tones: Tones) -> Any:
    """Returns a (C, H, W) `tv_tensors.Image`, from a PIL image, an (H, W, C) array, a (C, H, W) tensor or a file.

    A tuple of views gives a tuple of those.
    """
    if isinstance(image, tuple | list) and image:
        return tuple(as_tensor(view, channels, tones) for view in image)
    if file := as_image_file(image):
        image = file.open()
    if isinstance(image, Image.Image):
        image = pixels_of(image, channels, tones)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        # Left channels-last in memory: that is the layout that torch resizes fastest.
        image = torch.from_numpy(np.require(np.atleast_3d(image), requirements=["C", "W"])).permute(2, 0, 1)
    if not isinstance(image, torch.Tensor) or image.ndim not in (2, 3):
        raise UserError("its image is not a PIL image, an (H, W, C) array or a (C, H, W) tensor.")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise UserError(f"its image is {image.dtype}. Give uint8, or floats that are ready for the model.")
    if image.dtype == torch.uint8 and channels == 3 and image.shape[:-2] in ((), (1,)):
        image = image.repeat(3, 1, 1)
    return tv_tensors.Image(image)


def size_of(image: Any) -> tuple[int, int]:
    """Returns the (height, width) of an image, or of the first of its views."""
    return size_of(image[0]) if isinstance(image, tuple) else (image.shape[-2], image.shape[-1])
