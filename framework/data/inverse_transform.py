"""Mapping predictions from the model's input back to the original image.

Two probe boxes go through the test transforms in place of the target. Where they land gives the scale and the shift,
whoever wrote the transforms.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision import tv_tensors

from framework.errors import UserError

Size = tuple[int, int]

# As fractions of the image. Near its middle, to survive a crop, and unlike each other, to show a flip or a turn.
_PROBES = ((0.3, 0.35, 0.45, 0.6), (0.5, 0.4, 0.7, 0.65))


@dataclass(frozen=True)
class InverseTransform:
    """Undoes the test transforms, which have put a point p of the image at `p * scale + shift`.

    Attributes:
        size: the original image's (height, width).
        scale, shift: each as (x, y).
    """

    size: Size
    scale: tuple[float, float]
    shift: tuple[float, float]

    @staticmethod
    def probe(size: Size) -> dict[str, Any]:
        """Returns the target to send through the transforms with an image of `size`."""
        boxes = tv_tensors.BoundingBoxes(_probe_boxes(size), format="XYXY", canvas_size=size, clamping_mode=None)
        return {"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=torch.int64)}

    @classmethod
    def from_probe(cls, probe: dict[str, Any], size: Size) -> Self:
        """Reads the scale and the shift off a probe that has been through the transforms."""
        before, after = (
            boxes.as_subclass(Tensor).double().reshape(-1, 2) for boxes in (_probe_boxes(size), probe["boxes"])
        )
        if before.shape == after.shape:
            scale = (after[-1] - after[0]) / (before[-1] - before[0])
            shift = after[0] - before[0] * scale
            if (scale > 0).all() and (before * scale + shift - after).abs().max() < 0.05:
                (x_scale, y_scale), (x_shift, y_shift) = scale.tolist(), shift.round(decimals=2).tolist()
                return cls(size, (x_scale, y_scale), (x_shift, y_shift))
        raise UserError(
            "INPUT.TEST_TRANSFORMS flip, turn or warp it, or round, clip or drop its boxes, so that predictions cannot "
            "be mapped back. For this task they may only resize, pad and crop."
        )

    def points(self, points: Tensor) -> Tensor:
        """Maps (..., 2) points, or (..., 4) boxes, from the input's pixels to the image's."""
        times = points.shape[-1] // 2
        return (points - points.new_tensor(self.shift * times)) / points.new_tensor(self.scale * times)

    def maps(self, maps: Tensor, input_size: Size) -> Tensor:
        """Resamples float (C, h, w) maps that span an input of `input_size`, at any stride, to (C, *size).

        What a crop has cut off gets the values of the nearest edge.
        """
        xs, ys = (
            2 * ((torch.arange(count, device=maps.device) + 0.5) * scale + shift) / side - 1
            for count, scale, shift, side in zip(self.size[::-1], self.scale, self.shift, input_size[::-1], strict=True)
        )
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
        return functional.grid_sample(maps[None].float(), grid, padding_mode="border", align_corners=False)[0]


def _probe_boxes(size: Size) -> Tensor:
    return torch.tensor(_PROBES) * torch.tensor(size[::-1] * 2)
