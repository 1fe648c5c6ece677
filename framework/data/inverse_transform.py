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
        scale, shift: each as (x, y). A scale is negative along an axis that is flipped, as only that of a view can be.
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
    def from_probe(cls, probe: dict[str, Any], size: Size, may_flip: bool = False) -> Self:
        """Reads the scale and the shift off a probe that has been through the transforms."""
        before, after = (
            boxes.as_subclass(Tensor).double().reshape(-1, 2) for boxes in (_probe_boxes(size), probe["boxes"])
        )
        if before.shape == after.shape:
            if may_flip:  # a flip has exchanged each box's two sides along that axis
                is_flipped = after[2:].sum(0) < after[:2].sum(0)
                after = torch.where(is_flipped, after[[1, 0, 3, 2]], after)
            scale = (after[-1] - after[0]) / (before[-1] - before[0])
            shift = after[0] - before[0] * scale
            if (scale != 0 if may_flip else scale > 0).all() and (before * scale + shift - after).abs().max() < 0.05:
                (x_scale, y_scale), (x_shift, y_shift) = scale.tolist(), shift.round(decimals=2).tolist()
                return cls(size, (x_scale, y_scale), (x_shift, y_shift))
        if may_flip:
            raise UserError("a view's transforms turn or warp it, or change its boxes, so it has no `geometry`.")
        raise UserError(
            "INPUT.TEST_TRANSFORMS flip, turn or warp it, or round, clip or drop its boxes, so that predictions cannot "
            "be mapped back. For this task they may only resize, pad and crop."
        )

    def points(self, points: Tensor) -> Tensor:
        """Maps (..., 2) points, or (..., 4) boxes, from the input's pixels to the image's."""
        times = points.shape[-1] // 2
        return (points - points.new_tensor(self.shift * times)) / points.new_tensor(self.scale * times)

    def boxes_in(self, other: "InverseTransform", boxes: Tensor) -> Tensor:
        """Maps (..., 4) boxes from this input's pixels to those of `other`, another view of the same image."""
        moved = self.points(boxes) * boxes.new_tensor(other.scale * 2) + boxes.new_tensor(other.shift * 2)
        return torch.cat([moved[..., :2].minimum(moved[..., 2:]), moved[..., :2].maximum(moved[..., 2:])], -1)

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
