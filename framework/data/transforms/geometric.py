"""The built-in transforms. Each takes an image's boxes, masks and keypoints along, and serves for a classifier too."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision import ops, tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from framework.annotations.tones import GREY
from framework.data.transforms.outlines import Outlines
from framework.errors import UserError
from framework.registry import TRANSFORMS
from framework.tasks.collate import Sample

_MAX_SHIFT = 1024


@TRANSFORMS.register("resize", _size="fixed", _outlines=True)
def resize(sample: Sample, input_size: list[int]) -> Sample:
    """Resizes to exactly INPUT.SIZE, a height and a width; one number gives a square."""
    return _resized(sample, *height_and_width(input_size))


@TRANSFORMS.register("resize_short_side", _outlines=True)
def resize_short_side(sample: Sample, short_sides: list[int], longest_side: int) -> Sample:
    """Scales the short side to one of INPUT.MIN_SIZE_*, or less where the long one would pass INPUT.MAX_SIZE_*."""
    if not short_sides or min(*short_sides, longest_side) < 1:
        raise UserError(f"resize_short_side needs sizes above 0, not {short_sides} and {longest_side}.")
    size = sample[0].shape[-2:]
    short_side = short_sides[int(torch.randint(len(short_sides), ()))]
    return _scaled(sample, min(short_side / min(size), longest_side / max(size)))


@TRANSFORMS.register("flip", _size="same", _outlines=True)
def flip(sample: Sample, p: float = 0.5, mirrored_labels: Mapping[int, int] | None = None) -> Sample:
    """Mirrors left and right with the probability `p`. Left and right keypoints, and classes, change places."""

    def mirrored(part: Tensor) -> Tensor:
        flipped = functional.horizontal_flip(part)
        if isinstance(part, tv_tensors.KeyPoints):
            flipped[..., 0] += 1  # torchvision mirrors boxes to W - x, but points to W - 1 - x
        return flipped

    if torch.rand(()) >= p:
        return sample
    image, target = _moved(sample, mirrored, Outlines.flip)
    if not mirrored_labels:
        return image, target
    labels = torch.as_tensor(target["labels"] if isinstance(target, dict) else target)
    labels = labels.clone().apply_(lambda label: mirrored_labels.get(label, label))
    return image, target | {"labels": labels} if isinstance(target, dict) else labels.tolist()


@TRANSFORMS.register("crop", _outlines=True)
def crop(sample: Sample, min_fraction: float = 0.7, p: float = 1.0) -> Sample:
    """Cuts out a random part with the probability `p`. Each side keeps from `min_fraction` to all of its length."""
    if not 0 < min_fraction <= 1:
        raise UserError(f"crop's min_fraction is above 0 and at most 1, not {min_fraction}.")
    if torch.rand(()) >= p:
        return sample
    height, width = (max(1, round(side * _uniform(min_fraction, 1))) for side in sample[0].shape[-2:])
    return _cropped(sample, height, width)


@TRANSFORMS.register("shift", _size="same", _outlines=True)
def shift(sample: Sample, pixels: int = 4) -> Sample:
    """Moves the image by up to `pixels` each way, and fills the gap with black."""
    height, width = sample[0].shape[-2:]
    shift_choices(pixels)
    return _cropped(_padded(sample, [pixels] * 4), height, width)


def shift_choices(pixels: int) -> int:
    if not 0 <= pixels <= _MAX_SHIFT:
        raise UserError(f"shift's pixels are from 0 to {_MAX_SHIFT}, not {pixels}.")
    return 2 * pixels + 1


@TRANSFORMS.register("large_scale_jitter", _size="fixed", _outlines=True)
def large_scale_jitter(sample: Sample, input_size: list[int], min_scale: float = 0.1, max_scale: float = 2.0) -> Sample:
    """Fits the image into INPUT.SIZE times a random scale, and then crops it, or pads it with grey, to INPUT.SIZE."""
    if not 0 < min_scale <= max_scale:
        raise UserError(f"large_scale_jitter needs 0 < min_scale <= max_scale, not {min_scale} and {max_scale}.")
    height, width = height_and_width(input_size)
    fit = min(height / sample[0].shape[-2], width / sample[0].shape[-1])
    sample = _scaled(sample, fit * _uniform(min_scale, max_scale))
    sample = _cropped(sample, min(height, sample[0].shape[-2]), min(width, sample[0].shape[-1]))
    padding = [0, 0, width - sample[0].shape[-1], height - sample[0].shape[-2]]
    return _padded(sample, padding, 0 if sample[0].is_floating_point() else GREY)


@TRANSFORMS.register("color_jitter", _size="same", _outlines=True)
def color_jitter(brightness: float = 0.2, contrast: float = 0.2, saturation: float = 0.2, hue: float = 0.0) -> Any:
    """Changes brightness, contrast, saturation and hue at random, each by up to that share."""
    try:
        return v2.ColorJitter(brightness, contrast, saturation, hue)
    except ValueError as error:
        raise UserError(f"color_jitter: {error}") from None


def height_and_width(input_size: list[int]) -> tuple[int, int]:
    if len(input_size) not in (1, 2):
        raise UserError(f"INPUT.SIZE is a height and a width, or one number for both, not {input_size}.")
    return input_size[0], input_size[-1]


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _moved(sample: Sample, move: Callable[[Tensor], Tensor], move_outlines: Callable[[Outlines], Outlines]) -> Sample:
    def moved(part: Any) -> Any:
        if isinstance(part, Outlines):
            return move_outlines(part)
        return move(part) if isinstance(part, tv_tensors.TVTensor) else part

    image, target = sample
    return move(image), {key: moved(part) for key, part in target.items()} if isinstance(target, dict) else target


def _padded(sample: Sample, padding: list[int], fill: int = 0) -> Sample:
    """`padding` is for the left, top, right and bottom. `fill` is for the image alone."""
    image, (left, top, right, bottom) = sample[0], padding
    return _moved(
        sample,
        lambda part: functional.pad(part, padding, fill=fill if part is image else 0),
        lambda masks: masks.crop(-top, -left, top + image.shape[-2] + bottom, left + image.shape[-1] + right),
    )


def _resized(sample: Sample, height: int, width: int) -> Sample:
    def resized(part: Tensor) -> Tensor:
        if isinstance(part, tv_tensors.Mask):
            # torchvision's own choice for masks, `nearest`, moves them by half a pixel against the image.
            exact = functional.InterpolationMode.NEAREST_EXACT
            return tv_tensors.Mask(functional.resize_image(part.as_subclass(Tensor), [height, width], exact))
        return functional.resize(part, [height, width], antialias=True)

    return _moved(sample, resized, lambda masks: masks.resize(height, width))


def _scaled(sample: Sample, scale: float) -> Sample:
    return _resized(sample, *(max(1, round(side * scale)) for side in sample[0].shape[-2:]))


def _cropped(sample: Sample, height: int, width: int) -> Sample:
    """At a random place. The box of an object that is cut shrinks to what is left of its mask."""
    full_height, full_width = sample[0].shape[-2:]
    top, left = int(torch.randint(full_height - height + 1, ())), int(torch.randint(full_width - width + 1, ()))
    window = top, left, height, width
    image, target = _moved(sample, lambda part: functional.crop(part, *window), lambda masks: masks.crop(*window))
    if isinstance(target, dict) and "masks" in target:
        low, high = _mask_boxes(sample[1]["masks"]).view(-1, 2, 2).unbind(1)
        is_outside = (low < torch.tensor([left, top])) | (high > torch.tensor([left + width, top + height]))
        is_cut = is_outside.any(1) & high.any(1)
        target["boxes"][is_cut] = _mask_boxes(target["masks"])[is_cut]
    return image, target


def _mask_boxes(masks: Tensor | Outlines) -> Tensor:
    """Returns (N, 4): the corners of each mask's pixels, or zeros where it has none."""
    if isinstance(masks, Outlines):
        return masks.boxes()
    masks, boxes = masks.as_subclass(Tensor), torch.zeros(len(masks), 4)
    has_pixels = masks.count_nonzero((1, 2)) > 0
    boxes[has_pixels] = ops.masks_to_boxes(masks[has_pixels]) + torch.tensor([0, 0, 1, 1])
    return boxes
