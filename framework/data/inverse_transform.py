"""Where the test transforms put an image, so that predictions can be mapped back to its own pixels.

Two probe boxes go through the transforms in place of the objects. Where they land gives the scale and the shift,
whoever wrote the transforms.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision import tv_tensors

from framework.annotations.ground_truth import Truth
from framework.errors import UserError
from framework.tasks.detection.targets import Size, Target

# As fractions of the image. Near its middle, to survive a crop, and unlike each other, to show a flip or a turn.
_PROBES = ((0.3, 0.35, 0.45, 0.6), (0.5, 0.4, 0.7, 0.65))


@dataclass(frozen=True)
class Frame:
    """A point p of the image, of `size`, is at `p * scale + shift` in the model's input. Both are (x, y)."""

    size: Size
    scale: tuple[float, float]
    shift: tuple[float, float]

    def restored(self, points: Tensor) -> Tensor:
        """(..., 2) points, or (..., 4) boxes, from the input's pixels to the image's."""
        times = points.shape[-1] // 2
        return (points - points.new_tensor(self.shift * times)) / points.new_tensor(self.scale * times)


@dataclass(frozen=True)
class FramedTruth:
    """The target of a detector's test image. It is no dict, so it stays off the device."""

    frame: Frame
    truth: Truth


def _probe_boxes(size: Size) -> Tensor:
    return torch.tensor(_PROBES) * torch.tensor(size[::-1] * 2)


def probe(size: Size) -> Target:
    boxes = tv_tensors.BoundingBoxes(_probe_boxes(size), format="XYXY", canvas_size=size, clamping_mode=None)
    return {"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=torch.int64)}


def frame_of(transformed: Target, size: Size) -> Frame:
    """From the `probe` of an image of `size`, after the transforms."""
    before, after = (
        boxes.as_subclass(Tensor).double().reshape(-1, 2) for boxes in (_probe_boxes(size), transformed["boxes"])
    )
    if before.shape == after.shape:
        scale = (after[-1] - after[0]) / (before[-1] - before[0])
        shift = after[0] - before[0] * scale
        if (scale > 0).all() and (before * scale + shift - after).abs().max() < 0.05:
            (x_scale, y_scale), (x_shift, y_shift) = scale.tolist(), shift.round(decimals=2).tolist()
            return Frame(size, (x_scale, y_scale), (x_shift, y_shift))
    raise UserError(
        "INPUT.TEST_TRANSFORMS flip, turn or warp it, or round, clip or drop its boxes, so that predictions cannot be "
        "mapped back. A detector's may only resize, pad and crop."
    )
