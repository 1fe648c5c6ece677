"""Training on tiles: the crop around objects, for images that are too large to be shown whole."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch

from framework import TRANSFORMS, Supplied, TransformContext, UserError, pad_sample, resize_sample

from .targets import Sample, Size, per_object_fields, size_of
from .transforms import GREY, box_areas, crop_objects, require_objects, uniform


@TRANSFORMS.register("crop_around_objects", output_size="fixed", moves_outlines=True)
def crop_around_objects(
    sample: Sample,
    context: TransformContext,
    input_size: Annotated[list[int], Supplied("INPUT.SIZE")],
    background: float = 0.2,
    jitter: float = 1.25,
    min_visible: float = 0.3,
) -> Sample:
    """Cuts out a tile of INPUT.SIZE that shows a random object or, for a share `background` of the tiles, any place.

    Each class in the image is as likely to be chosen. The tile is enlarged or reduced by up to the factor `jitter`, and
    padded with grey where the image is too small. An object is dropped if less than `min_visible` of its box is left,
    unless it fills that share of the tile.
    """
    require_objects("crop_around_objects", sample)
    if not (0 <= background <= 1 and jitter >= 1):
        raise UserError(
            f"crop_around_objects needs a background from 0 to 1 and a jitter of 1 or more, not {background} and "
            f"{jitter}."
        )
    (image, target), wanted = sample, (input_size[0], input_size[-1])
    zoom, full = math.exp(uniform(-1, 1) * math.log(jitter)), size_of(image)
    height, width = (min(max(round(side / zoom), 1), most) for side, most in zip(wanted, full, strict=True))
    boxes, labels = target["boxes"].numpy(), target["labels"].numpy()
    if len(boxes) and torch.rand(()) >= background:
        x1, y1, x2, y2 = boxes[_choose(np.flatnonzero(labels == _choose(np.unique(labels))))].tolist()
    else:
        x1, y1, x2, y2 = 0, 0, full[1], full[0]
    top, left = _draw_start(y1, y2, height, full[0]), _draw_start(x1, x2, width, full[1])
    least = min_visible * np.minimum(box_areas(boxes), height * width)
    sample = crop_objects(sample, (top, left, height, width), least, per_object_fields(context.dataset))
    size = [min(max(round(side * zoom), 1), most) for side, most in zip((height, width), wanted, strict=True)]
    return pad_sample(resize_sample(sample, *size), [0, 0, wanted[1] - size[1], wanted[0] - size[0]], GREY)


def count_tiles(size: Size, scale: float, tile: Sequence[int]) -> float:
    """Returns how many tiles hold as many pixels as an image at a scale, and at least 1."""
    return math.prod(max(side * scale / each, 1) for side, each in zip(size, tile, strict=True))


def _choose(values: np.ndarray) -> int:
    return int(values[int(torch.randint(len(values), ()))])


def _draw_start(low: float, high: float, side: int, length: int) -> int:
    """Returns where a tile starts along one axis, so that it holds the span from `low` to `high` or lies inside it."""
    first, last = sorted((math.floor(low), math.ceil(high) - side))
    return min(max(int(torch.randint(first, last + 1, ())), 0), length - side)
