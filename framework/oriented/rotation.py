"""The random rotation."""

from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import InterpolationMode, functional

from framework import TRANSFORMS, Spatial, UserError, find_leaves, map_tensors

_GREY = 128


@TRANSFORMS.register("rotate", output_size="same")
def rotate(sample: tuple[Any, Any], degrees: float = 180.0, p: float = 0.5, step: float = 0.0) -> tuple[Any, Any]:
    """With the probability `p`, turns the image about its centre by up to `degrees` each way, and fills up with grey.

    With a `step`, such as 90, the angle is a multiple of that. An upright box grows to hold its turned self.
    """
    if not 0 <= step <= degrees <= 180:
        raise UserError(f"rotate needs 0 <= step <= degrees <= 180, not {step} and {degrees}.")
    if parts := find_leaves(Spatial, sample[1]):
        raise UserError(f"rotate cannot turn a {type(parts[0]).__name__}.")
    if torch.rand(()) >= p:
        return sample
    if step:
        choices = sorted({number * step % 360 for number in range(-int(degrees / step), int(degrees / step) + 1)})
        angle = choices[int(torch.randint(len(choices), ()))]
    else:
        angle = degrees * (2 * float(torch.rand(())) - 1)

    def turn_image(image: Tensor) -> Tensor:
        fill = 0 if image.is_floating_point() else _GREY  # floats are normalised already
        return functional.rotate(image, angle, InterpolationMode.BILINEAR, fill=fill)

    def turn_target(part: Tensor) -> Tensor:
        return functional.rotate(part, angle) if isinstance(part, tv_tensors.TVTensor) and part.numel() else part

    return map_tensors(turn_image, sample[0]), map_tensors(turn_target, sample[1])
