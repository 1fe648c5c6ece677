"""The built-in transforms of a whole batch.

Each takes (N, C, H, W) pixels from 0 to 255 and (N, 4) `draws`, random numbers from 0 to under 1, on one device. None
reads a value back, so none waits for a GPU.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from framework.annotations.tones import GREY
from framework.data.transforms.geometric import height_and_width, shift_choices
from framework.errors import UserError
from framework.registry import BATCH_TRANSFORMS


@BATCH_TRANSFORMS.register("flip", mirrors=True)
def flip(images: Tensor, draws: Tensor, p: float = 0.5) -> Tensor:
    """Mirrors left and right with the probability `p`."""
    return torch.where(_each(draws[:, 0] < p), images.flip(-1), images)


@BATCH_TRANSFORMS.register("shift")
def shift(images: Tensor, draws: Tensor, pixels: int = 4) -> Tensor:
    """Moves each image by up to `pixels` each way, and fills the gap with black."""
    height, width = images.shape[-2:]
    top, left = (draws[:, :2] * shift_choices(pixels)).long().clamp(max=2 * pixels).T
    windows = functional.pad(images, [pixels] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


@BATCH_TRANSFORMS.register("random_resized_crop")
def random_resized_crop(images: Tensor, draws: Tensor, input_size: list[int], min_area: float = 0.35) -> Tensor:
    """Cuts out a random part with at least `min_area` of each image, and resizes it to INPUT.SIZE."""
    if not 0 < min_area <= 1:
        raise UserError(f"random_resized_crop's min_area is above 0 and at most 1, not {min_area}.")
    # The part's width over its height, each as a share of the image's.
    ratio = _log_uniform(draws[:, 0], 3 / 4, 4 / 3) * images.shape[-2] / images.shape[-1]
    ratio = ratio.clamp(min_area, 1 / min_area)
    area = min_area + draws[:, 1] * (torch.minimum(ratio, 1 / ratio) - min_area)
    sides = (area / ratio).sqrt(), (area * ratio).sqrt()
    rows, columns = (
        2 * (side[:, None] * _centres(count, images) + ((1 - side) * place)[:, None]) - 1
        for side, place, count in zip(sides, draws[:, 2:].T, height_and_width(input_size), strict=True)
    )
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


@BATCH_TRANSFORMS.register("color_jitter")
def color_jitter(
    images: Tensor,
    draws: Tensor,
    brightness: float = 0.2,
    contrast: float = 0.2,
    saturation: float = 0.2,
    hue: float = 0.0,
) -> Tensor:
    """Changes brightness, contrast, saturation and hue at random and in that order, each by up to that share."""
    if min(brightness, contrast, saturation, hue) < 0 or hue > 0.5:
        raise UserError("color_jitter takes shares of at least 0, and a hue of at most 0.5.")

    def away_from(base: Tensor | int, share: float, draw: Tensor) -> Tensor:
        least = max(0, 1 - share)
        return (base + (images - base) * _each(least + draw * (1 + share - least))).clamp_(0, 255)

    if brightness:
        images = away_from(0, brightness, draws[:, 0])
    if contrast:
        images = away_from(_grey(images).mean((2, 3), keepdim=True), contrast, draws[:, 1])
    if saturation:
        images = away_from(_grey(images), saturation, draws[:, 2])
    return _turned_hue(images, hue * (2 * draws[:, 3] - 1)) if hue and images.shape[1] == 3 else images


@BATCH_TRANSFORMS.register("random_erasing")
def random_erasing(images: Tensor, draws: Tensor, p: float = 0.25, max_area: float = 0.33) -> Tensor:
    """Paints a random rectangle grey, with the probability `p`."""
    if not (0 <= p <= 1 and 0.02 <= max_area <= 1):
        raise UserError(f"random_erasing takes a p from 0 to 1 and a max_area from 0.02 to 1, not {p} and {max_area}.")
    # A draw that is under p is uniform under it, so it chooses the area too.
    area = (0.02 + draws[:, 0] / (p or 1) * (max_area - 0.02)) * (draws[:, 0] < p)
    ratio = _log_uniform(draws[:, 1], 0.3, 3.3) * images.shape[-2] / images.shape[-1]
    sides = (area / ratio).sqrt().clamp(max=1), (area * ratio).sqrt().clamp(max=1)
    rows, columns = (
        (_centres(count, images) - ((1 - side) * place + side / 2)[:, None]).abs() < side[:, None] / 2
        for side, place, count in zip(sides, draws[:, 2:].T, images.shape[-2:], strict=True)
    )
    return torch.where(rows[:, None, :, None] & columns[:, None, None], GREY, images)


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _centres(count: int, images: Tensor) -> Tensor:
    """Returns the centres of the pixels along a side of length 1."""
    return (torch.arange(count, device=images.device) + 0.5) / count


def _log_uniform(draw: Tensor, low: float, high: float) -> Tensor:
    return low * (draw * math.log(high / low)).exp()


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R BT.601


def _turned_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    high = images.amax(1, keepdim=True)
    span = high - images.amin(1, keepdim=True)
    sixths = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    )
    sixths = sixths / span.clamp(min=1e-6) + 6 * _each(turns)
    places = torch.cat([sixths + start for start in (5, 3, 1)], 1) % 6
    return high - span * torch.minimum(places, 4 - places).clamp(0, 1)
