"""Converting the images that datasets and transforms return to tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from framework.annotations.image_files import read_image
from framework.annotations.rasters import Raster
from framework.annotations.tones import Tones
from framework.data.images.image_file import as_image_file
from framework.errors import UserError


def pixels_of(image: Image.Image | Raster, channels: int, tones: Tones) -> torch.Tensor:
    """Returns uint8 (C, H, W), channels-last in memory."""
    return torch.from_numpy(tones.pixels(image, channels)).permute(2, 0, 1)


def as_tensor(image: Any, channels: int, tones: Tones) -> Any:
    """Returns a (C, H, W) `tv_tensors.Image`, from a PIL image, an (H, W, C) array, a (C, H, W) tensor or a file.

    A tuple of views gives a tuple of those. `tones` scale images and files, and leave arrays and tensors as they are.
    """
    if isinstance(image, tuple | list) and image:
        return tuple(as_tensor(view, channels, tones) for view in image)
    if file := as_image_file(image):
        image = read_image(file.path, file.recorded_size, reads_bands=tones.reads_bands)
    if isinstance(image, Image.Image | Raster):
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


def raster_of(values: NDArray[Any] | torch.Tensor, bands: int) -> Raster:
    """Returns a (C, H, W) tensor or an (H, W, C) array as unscaled bands. An array may be (C, H, W) too, or masked."""
    if isinstance(values, torch.Tensor):
        is_first, array = True, (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    else:
        is_first = values.shape[:1] == (bands,) != values.shape[-1:]
        array = np.ma.filled(values.astype(np.float64), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise UserError(f"it is {array.dtype} of the shape {array.shape}, and not an image of {bands} bands.")
    return Raster(np.moveaxis(array, 0, 2) if is_first and array.ndim == 3 else np.atleast_3d(array))


def as_bands(picture: Image.Image, tones: Tones) -> Any:
    """Returns a drawn picture for a check of any model. For one that takes bands, those repeat its colours."""
    if not tones.band_ranges:
        return picture
    return np.asarray(picture.convert("RGB")).take(range(len(tones.band_ranges)), 2, mode="wrap")


def size_of(image: Any) -> tuple[int, int]:
    """Returns the (height, width) of an image, or of the first of its views."""
    return size_of(image[0]) if isinstance(image, tuple) else (image.shape[-2], image.shape[-1])
