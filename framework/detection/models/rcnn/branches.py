"""The branches of an R-CNN's second stage, each of which pools regions from the pyramid and predicts from them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework import UserError, map_tensors

from ..detector import in_fp32, to_fp32
from ..parts.ground_truth import Objects
from ..parts.weighing import sum_rows
from .regions import Regions

Pooler = Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]


class BoxBranch(nn.Module):
    """Pools regions from the pyramid, and runs the box head on the result."""

    def __init__(self, head: nn.Module, pool: Pooler) -> None:
        super().__init__()
        self.head, self.pool = in_fp32(head), pool

    def forward(self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor, gradient_scale: float = 1.0) -> Any:
        """Returns the head's outputs. `gradient_scale` weighs what the backward pass hands on to the pyramid."""
        if torch.jit.is_tracing():
            return map_tensors(_drop_dummy, self.head(self.pool(maps, _add_dummy(boxes), _add_dummy(images))))
        pooled = self.pool(maps, boxes, images)
        if gradient_scale != 1 and pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient * gradient_scale)
        return self.head(pooled)

    def of_images(self, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Any:
        """Returns the head's outputs for a list of each image's boxes, end to end."""
        return self(maps, torch.cat(list(boxes)), image_numbers(boxes))


class RoiBranch(nn.Module):
    """The base class of a further branch, which predicts something more for each detection, as masks are.

    A subclass has `losses` and `predict`. Their `features` are (R, `in_channels`, S, S), and R may be 0.

    Attributes:
        pooled_size: that S. A subclass may set another.
    """

    pooled_size = 7
    pool: Pooler  # the model sets it, from MODEL.ROI_POOLER

    def trains_on(self, regions: Regions) -> Tensor:
        """Returns (R,): which of the sampled regions `losses` gets. By default they are those with an object."""
        return regions.is_foreground

    def losses(self, features: Tensor, regions: Regions) -> Objects:
        """Returns named losses, each (R, ...). Their sum over the real rows is divided by the number of those.

        A loss that is a single number is taken as it is. It has to leave out the rows that are not `regions.is_real`.
        """
        raise NotImplementedError

    def predict(self, features: Tensor, detections: Objects) -> Objects:
        """Returns further fields, each (R, ...), for the `boxes`, `scores` and `labels` of all images end to end."""
        raise NotImplementedError

    def forward(self, maps: Sequence[Tensor], rows: Regions | Objects) -> Objects:
        """Returns the normalised losses of regions, or the further fields of detections that have their `images`."""
        return self._train(maps, rows) if isinstance(rows, Regions) else self._detect(maps, rows)

    def _train(self, maps: Sequence[Tensor], regions: Regions) -> Objects:
        regions = regions.select(self.trains_on(regions))
        losses = to_fp32(self.losses(self.pool(maps, regions.boxes, regions.images), regions))
        is_real, source = regions.is_real, f"{type(self).__name__}.losses"
        return {
            name: sum_rows(values, is_real, source) / is_real.sum().clamp(min=1) if values.ndim else values
            for name, values in losses.items()
        }

    def _detect(self, maps: Sequence[Tensor], detections: Objects) -> Objects:
        if torch.jit.is_tracing():
            detections = map_tensors(_add_dummy, detections)
        fields = self.predict(self.pool(maps, detections["boxes"], detections["images"]), detections)
        fields = {name: to_fp32(each) if each.is_floating_point() else each for name, each in fields.items()}
        if torch.jit.is_tracing():
            return map_tensors(_drop_dummy, fields)
        for name, values in fields.items():
            if values.shape[:1] != detections["boxes"].shape[:1]:
                raise UserError(
                    f"{type(self).__name__}.predict has to return a row for each of {len(detections['boxes'])} "
                    f"detections, but its `{name}` has the shape {tuple(values.shape)}."
                )
        return fields


def image_numbers(boxes: Sequence[Tensor]) -> Tensor:
    """Returns the image of each box, for a list of each image's boxes, end to end."""
    return torch.cat([torch.zeros_like(each[:, 0], dtype=torch.int64) + image for image, each in enumerate(boxes)])


def _add_dummy(rows: Tensor) -> Tensor:
    """Adds a row of zeros, since an exported GroupNorm, sort or flatten fails on an empty batch."""
    return torch.cat([rows, rows.new_zeros(1, *map(int, rows.shape[1:]))])


def _drop_dummy(rows: Tensor) -> Tensor:
    return rows[:-1]
