"""The transforms that serve every task. Each takes the `tv_tensors` of a target along with its image."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from framework.annotations import limits
from framework.annotations.tones import GREY
from framework.data.images.convert import size_of
from framework.errors import UserError
from framework.registry import TRANSFORMS, Supplied
from framework.structures import Spatial, find_leaves, map_leaves
from framework.tasks.collate import Sample
from framework.tasks.task import Task

_MAX_SHIFT = 1024
SPATIAL = tv_tensors.TVTensor | Spatial  # the parts of a target that follow the image
SuppliedTask = Annotated[Task | None, Supplied()]


def resize_resolution(size: tuple[int, int], input_size: list[int]) -> float:
    """Returns how many pixels of an image of `size` go to one of the resized image's, along a side, at the least."""
    return min(side / wanted for side, wanted in zip(size, height_and_width(input_size), strict=True))


@TRANSFORMS.register(
    "resize", output_size="fixed", moves_outlines=True, deterministic=True, spare_resolution=resize_resolution
)
def resize(sample: Sample, input_size: list[int]) -> Sample:
    """Resizes to exactly INPUT.SIZE, a height and a width; one number gives a square."""
    return resize_sample(sample, *height_and_width(input_size))


@TRANSFORMS.register("resize_without_antialiasing", output_size="fixed", moves_outlines=True)
def resize_without_antialiasing(sample: Sample, input_size: list[int]) -> Sample:
    """Resizes to exactly INPUT.SIZE by plain bilinear interpolation, as RF-DETR's processor does."""
    return resize_sample(sample, *height_and_width(input_size), antialias=False)


@TRANSFORMS.register("resize_short_side", moves_outlines=True)
def resize_short_side(sample: Sample, short_sides: list[int], longest_side: int) -> Sample:
    """Scales the short side to one of INPUT.MIN_SIZE_*, or less where the long one would pass INPUT.MAX_SIZE_*."""
    size, short_side = size_of(sample[0]), _draw_short_side(short_sides, longest_side)
    return scale_sample(sample, min(short_side / min(size), longest_side / max(size)))


@TRANSFORMS.register("resize_shortest_edge", moves_outlines=True)
def resize_shortest_edge(sample: Sample, short_sides: list[int], longest_side: int) -> Sample:
    """Scales as resize_short_side does, but rounds half a pixel up, as Detectron2 does, and not to an even side."""
    size, short_side = size_of(sample[0]), _draw_short_side(short_sides, longest_side)
    sides = [short_side if side == min(size) else short_side / min(size) * side for side in size]
    if max(sides) > longest_side:  # a second scaling, since its rounding errors decide which way a half goes
        sides = [longest_side / max(sides) * side for side in sides]
    return resize_sample(sample, *(max(1, int(side + 0.5)) for side in sides))


@TRANSFORMS.register("rescale", moves_outlines=True, deterministic=True, sets_scale=True)
def rescale(sample: Sample, factor: Annotated[float, Supplied("INPUT.SCALE")]) -> Sample:
    """Scales by the factor INPUT.SCALE, whatever the image's size. Evaluation and `predict` then use that scale too."""
    size = size_of(sample[0])
    if factor > 1 and math.prod(size) * factor**2 > limits.PIXELS:
        raise UserError(f"INPUT.SCALE {factor:g} gives it over {limits.PIXELS:,} pixels. It is a factor, such as 0.5.")
    return scale_sample(sample, factor)


def _draw_short_side(short_sides: list[int], longest_side: int) -> int:
    if not short_sides or min(*short_sides, longest_side) < 1:
        raise UserError(f"resize_short_side needs sizes above 0, not {short_sides} and {longest_side}.")
    return short_sides[int(torch.randint(len(short_sides), ()))]


@TRANSFORMS.register("flip", output_size="same", moves_outlines=True, mirrors=True, batched="flip")
def flip(
    sample: Sample, p: float = 0.5, mirrored_labels: Mapping[int, int] | None = None, task: SuppliedTask = None
) -> Sample:
    """Mirrors left and right with the probability `p`. Left and right keypoints, and classes, change places."""

    def mirrored(part: Tensor) -> Tensor:
        flipped = functional.horizontal_flip(part)
        if isinstance(part, tv_tensors.KeyPoints):
            flipped[..., 0] += 1  # torchvision mirrors boxes to W - x, but points to W - 1 - x
        return flipped

    if torch.rand(()) >= p:
        return sample
    image, target = _move(sample, mirrored, lambda part: part.flip())
    if not (mirrored_labels and task) or target is None:
        return image, target
    label_map = torch.tensor([mirrored_labels.get(label, label) for label in range(len(task.classes))])
    return image, task.relabel(target, label_map)


@TRANSFORMS.register("crop", moves_outlines=True)
def crop(sample: Sample, min_fraction: float = 0.7, p: float = 1.0, task: SuppliedTask = None) -> Sample:
    """Cuts out a random part with the probability `p`. Each side keeps from `min_fraction` to all of its length."""
    if not 0 < min_fraction <= 1:
        raise UserError(f"crop's min_fraction is above 0 and at most 1, not {min_fraction}.")
    if torch.rand(()) >= p:
        return sample
    height, width = (max(1, round(side * uniform(min_fraction, 1))) for side in size_of(sample[0]))
    return _crop_at_random(sample, height, width, task)


@TRANSFORMS.register("shift", output_size="same", moves_outlines=True, batched="shift")
def shift(sample: Sample, pixels: int = 4, task: SuppliedTask = None) -> Sample:
    """Moves the image by up to `pixels` each way, and fills the gap with black."""
    height, width = size_of(sample[0])
    shift_choices(pixels)
    return _crop_at_random(pad_sample(sample, [pixels] * 4), height, width, task)


def shift_choices(pixels: int) -> int:
    if not 0 <= pixels <= _MAX_SHIFT:
        raise UserError(f"shift's pixels are from 0 to {_MAX_SHIFT}, not {pixels}.")
    return 2 * pixels + 1


@TRANSFORMS.register("large_scale_jitter", output_size="fixed", moves_outlines=True)
def large_scale_jitter(
    sample: Sample, input_size: list[int], min_scale: float = 0.1, max_scale: float = 2.0, task: SuppliedTask = None
) -> Sample:
    """Fits the image into INPUT.SIZE times a random scale, and then crops it, or pads it with grey, to INPUT.SIZE."""
    if not 0 < min_scale <= max_scale:
        raise UserError(f"large_scale_jitter needs 0 < min_scale <= max_scale, not {min_scale} and {max_scale}.")
    height, width = height_and_width(input_size)
    fit = min(height / size_of(sample[0])[0], width / size_of(sample[0])[1])
    sample = scale_sample(sample, fit * uniform(min_scale, max_scale))
    sample = _crop_at_random(sample, min(height, size_of(sample[0])[0]), min(width, size_of(sample[0])[1]), task)
    padding = [0, 0, width - size_of(sample[0])[1], height - size_of(sample[0])[0]]
    return pad_sample(sample, padding, GREY)


@TRANSFORMS.register("zoom_out", moves_outlines=True)
def zoom_out(sample: Sample, max_scale: float = 4.0, p: float = 0.5) -> Sample:
    """SSD's zoom-out: with the probability `p`, puts the image on a grey canvas up to `max_scale` times as wide."""
    if max_scale < 1:
        raise UserError(f"zoom_out's max_scale is at least 1, not {max_scale}.")
    if torch.rand(()) >= p:
        return sample
    chosen = v2.RandomZoomOut(side_range=(1.0, max_scale)).make_params(find_leaves(Tensor, sample[0])[:1])
    return pad_sample(sample, chosen["padding"], GREY)


@TRANSFORMS.register("color_jitter", output_size="same", moves_outlines=True)
def color_jitter(brightness: float = 0.2, contrast: float = 0.2, saturation: float = 0.2, hue: float = 0.0) -> Any:
    """Changes brightness, contrast, saturation and hue at random, each by up to that share."""
    try:
        return _ColorJitter(brightness, contrast, saturation, hue)
    except ValueError as error:
        raise UserError(f"color_jitter: {error}") from None


class _ColorJitter(v2.ColorJitter):
    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        change = functools.partial(super().transform, params=params)
        return change_colours(change, inpt) if isinstance(inpt, tv_tensors.Image) else change(inpt)


def change_colours(change: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """Applies a torchvision transform that takes only grey or RGB. Bands go through it as a batch of grey images."""
    if image.shape[-3] in (1, 3):
        return change(image)
    return tv_tensors.Image(change(tv_tensors.Image(image.unsqueeze(-3))).squeeze(-3))


def height_and_width(input_size: list[int]) -> tuple[int, int]:
    if len(input_size) not in (1, 2):
        raise UserError(f"INPUT.SIZE is a height and a width, or one number for both, not {input_size}.")
    return input_size[0], input_size[-1]


def uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _move(sample: Sample, move: Callable[[Tensor], Tensor], move_spatial: Callable[[Spatial], Spatial]) -> Sample:
    """Applies one movement to the image or its views, and to all in the target that follows the image."""
    image, target = sample
    if find_leaves(SPATIAL, target):
        target = map_leaves(SPATIAL, lambda part: (move_spatial if isinstance(part, Spatial) else move)(part), target)
    return map_leaves(Tensor, move, image), target


def pad_sample(sample: Sample, padding: list[int], fill: int = 0) -> Sample:
    """Pads at the left, top, right and bottom. A uint8 image gets `fill`, and all else gets zeros."""
    left, top, right, bottom = padding
    filled = [id(view) for view in find_leaves(Tensor, sample[0]) if not view.is_floating_point()]
    return _move(
        sample,
        lambda part: functional.pad(part, padding, fill=fill if id(part) in filled else 0),
        lambda part: part.crop(-top, -left, top + part.size[0] + bottom, left + part.size[1] + right),
    )


def resize_sample(sample: Sample, height: int, width: int, *, antialias: bool = True) -> Sample:
    """Resizes the image, and all in the target that follows it."""

    def resized(part: Tensor) -> Tensor:
        if isinstance(part, tv_tensors.Mask):
            # torchvision's own choice for masks, `nearest`, moves them by half a pixel against the image.
            exact = functional.InterpolationMode.NEAREST_EXACT
            return tv_tensors.Mask(functional.resize_image(part.as_subclass(Tensor)[None], [height, width], exact)[0])
        return functional.resize(part, [height, width], antialias=antialias)

    return _move(sample, resized, lambda part: part.resize(height, width))


def scale_sample(sample: Sample, scale: float) -> Sample:
    return resize_sample(sample, *(max(1, round(side * scale)) for side in size_of(sample[0])))


def _crop_at_random(sample: Sample, height: int, width: int, task: Task | None) -> Sample:
    full_height, full_width = size_of(sample[0])
    top, left = int(torch.randint(full_height - height + 1, ())), int(torch.randint(full_width - width + 1, ()))
    return crop_sample(sample, top, left, height, width, task)


def crop_sample(sample: Sample, top: int, left: int, height: int, width: int, task: Task | None = None) -> Sample:
    """Cuts a rectangle out of the image, and of all in the target that follows it. `task` then mends the target."""
    window = top, left, height, width
    image, target = _move(sample, lambda part: functional.crop(part, *window), lambda part: part.crop(*window))
    return image, task.after_crop(sample[1], target, window) if task else target
