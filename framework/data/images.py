"""Decoding images, and bringing what a dataset returns to one form."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors

from framework.annotations.image_files import is_turned, opened
from framework.errors import UserError


def read_image(path: Path, size: tuple[int, int] | None = None) -> Image.Image:
    """The decoded image. `size` is the (height, width) that the annotations record.

    EXIF rotation is applied, unless only the unrotated image has that size.
    """
    with opened(path) as image:
        image.load()
        if not (is_turned(image) and size == (image.height, image.width) and image.height != image.width):
            ImageOps.exif_transpose(image, in_place=True)
    if size is not None and size != (image.height, image.width):
        raise UserError(
            f"{path} is {image.width}x{image.height} pixels, but its record says {size[1]}x{size[0]}. "
            "Use the image that was annotated, or correct the record."
        )
    return image


def as_tensor(image: Any, channels: int) -> tv_tensors.Image:
    """(C, H, W), from a PIL image, an (H, W, C) array or a (C, H, W) tensor."""
    if isinstance(image, Image.Image):
        image = np.array(_in_mode(image, "L" if channels == 1 else "RGB"))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        # Left channels-last in memory: that is the layout that torch resizes fastest.
        image = torch.from_numpy(np.require(np.atleast_3d(image), requirements=["C", "W"])).permute(2, 0, 1)
    if not isinstance(image, torch.Tensor) or image.ndim not in (2, 3):
        raise UserError("its image is not a PIL image, an (H, W, C) array or a (C, H, W) tensor.")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise UserError(f"its image is {image.dtype}. Give uint8, or floats that are ready for the model.")
    return tv_tensors.Image(image)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255.
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
            raise UserError("its image has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        image = Image.fromarray((pixels / 257).round().astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)
