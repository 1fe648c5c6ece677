"""The crops and augmentations that are usual for photos whose targets describe the whole image."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import v2

from framework.annotations.tones import GREY
from framework.data.images.convert import size_of
from framework.data.images.decoder import crop_resolution
from framework.data.transforms.geometric import SPATIAL, change_colours, height_and_width, resize_resolution
from framework.errors import UserError
from framework.registry import TRANSFORMS
from framework.structures import find_leaves, map_tensors
from framework.tasks.collate import Sample

CENTER_FRACTION = 0.9


def _random_crop_resolution(size: tuple[int, int], **arguments: Any) -> float:
    crop = random_resized_crop(**arguments)
    return crop_resolution(crop, (min(size), min(size)) if isinstance(crop, StretchedCrop) else size)


def _center_crop_resolution(size: tuple[int, int], input_size: list[int], fraction: float = CENTER_FRACTION) -> float:
    return fraction * resize_resolution(size, input_size)


@TRANSFORMS.register("random_resized_crop", output_size="fixed", spare_resolution=_random_crop_resolution)
def random_resized_crop(input_size: list[int], min_area: float = 0.35, stretch: bool = False) -> Any:
    """Cuts out a random part with at least `min_area` of the image, and resizes it to INPUT.SIZE.

    The part is near a square or, with `stretch`, near the image's own shape, as `resize` shows it in evaluation.
    """
    if not 0 < min_area <= 1:
        raise UserError(f"random_resized_crop's min_area is above 0 and at most 1, not {min_area}.")
    return (StretchedCrop if stretch else v2.RandomResizedCrop)(height_and_width(input_size), scale=(min_area, 1.0))


class StretchedCrop(v2.RandomResizedCrop):
    """Draws its part as if the image were a square."""

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        height, width = v2.query_size(flat_inputs)
        side = max(height, width)
        part = super().make_params([torch.empty((), dtype=torch.uint8).expand(1, side, side)])
        top, left = part["top"] * height // side, part["left"] * width // side
        rows, columns = max(1, part["height"] * height // side), max(1, part["width"] * width // side)
        return {"top": top, "left": left, "height": rows, "width": columns}


@TRANSFORMS.register("center_crop", output_size="fixed", deterministic=True, spare_resolution=_center_crop_resolution)
def center_crop(sample: Sample, input_size: list[int], fraction: float = CENTER_FRACTION) -> Sample:
    """Cuts out the middle in the shape of INPUT.SIZE, `fraction` as large as fits, and resizes it to INPUT.SIZE."""
    if not 0 < fraction <= 1:
        raise UserError(f"center_crop's fraction is above 0 and at most 1, not {fraction}.")
    size = height_and_width(input_size)
    scale = fraction * resize_resolution(size_of(sample[0]), input_size)
    return v2.Resize(size)(v2.CenterCrop([max(1, round(side * scale)) for side in size])(sample))


@TRANSFORMS.register("rand_augment")
def rand_augment(num_ops: int = 2, magnitude: int = 9) -> Any:
    """RandAugment: `num_ops` random changes of geometry or colour, each with a `magnitude` from 0 to 30."""
    if num_ops < 0 or not 0 <= magnitude <= 30:
        raise UserError(
            f"rand_augment takes num_ops from 0 and a magnitude from 0 to 30, not {num_ops} and {magnitude}."
        )
    augment = v2.RandAugment(num_ops, magnitude, interpolation=v2.InterpolationMode.BILINEAR, fill=GREY)
    return _ImageOnly("rand_augment", functools.partial(change_colours, augment))


@TRANSFORMS.register("random_erasing")
def random_erasing(p: float = 0.25, max_area: float = 0.33) -> Any:
    """Paints a random rectangle grey, with the probability `p`."""
    if not (0 <= p <= 1 and 0.02 <= max_area <= 1):
        raise UserError(f"random_erasing takes a p from 0 to 1 and a max_area from 0.02 to 1, not {p} and {max_area}.")
    return _ImageOnly("random_erasing", v2.RandomErasing(p, scale=(0.02, max_area), value=GREY))


class _ImageOnly:
    def __init__(self, name: str, transform: Callable[[Any], Any]) -> None:
        self._name, self._transform = name, transform

    def __call__(self, sample: Sample) -> Sample:
        image, target = sample
        if find_leaves(SPATIAL, target) or find_leaves(torch.Tensor, image)[0].is_floating_point():
            raise UserError(
                f"{self._name} is for a classifier's uint8 images. It would leave boxes and masks in place."
            )
        return map_tensors(self._transform, image), target
