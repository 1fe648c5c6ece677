"""Pads a training batch to one of a few shapes, for MODEL.STATIC_SHAPES."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from framework import TRANSFORMS, round_up

from .targets import PER_OBJECT, Size, Target

_FEWEST_ROWS = 128  # no image of COCO has more objects
_FEWEST_POINTS = 1024  # of one object's polygons
_GROWTH = 4 / 3  # from a short side to the next size. It is the commonest aspect ratio


@dataclass(frozen=True)
class PaddedSides:
    """Chooses the sides that a batch's images are padded to, each a `multiple` of pixels.

    Attributes:
        limits: the largest short side and the largest long side, if the transforms scale images to those.
        is_fixed: the transforms give all images one size, so there is nothing to gain from more padding.
    """

    multiple: int
    limits: tuple[int, int] | None = None
    is_fixed: bool = False

    @classmethod
    def for_transforms(
        cls, choices: Sequence[Mapping[str, Any]], short_sides: Sequence[int], longest_side: int, multiple: int
    ) -> Self:
        """Returns the sides that suit the last of the transforms that sets an image's size for the whole run."""
        for choice in reversed(choices):
            entry = TRANSFORMS.entry(choice["NAME"])
            if entry.options["output_size"] == "same" or choice.get("UNTIL") is not None:
                continue
            if "short_sides" not in inspect.signature(entry.target).parameters:
                return cls(multiple, is_fixed=entry.options["output_size"] == "fixed")
            longest = choice["ARGS"].get("longest_side", longest_side)
            return cls(multiple, (min(max(choice["ARGS"].get("short_sides", short_sides)), longest), longest))
        return cls(multiple)

    def __call__(self, sizes: Sequence[Size]) -> Size:
        """Returns the padded (height, width) for images of these sizes."""
        height, width = (round_up(self._side(max(sides)), self.multiple) for sides in zip(*sizes, strict=True))
        return height, width

    def _side(self, needed: int) -> int:
        if self.is_fixed:
            return needed
        if self.limits is None:  # four sizes to each doubling, such as 512, 640, 768 and 896
            return round_up(needed, 2 ** max((needed - 1).bit_length() - 3, 0))
        side, longest = self.limits
        while side // 2 >= needed:
            side //= 2
        while round_up(side, self.multiple) < needed:
            larger = int(np.ceil(side * _GROWTH))
            side = min(larger, longest) if side < longest else larger
        return side


def pad_targets(
    targets: Sequence[Target], sizes: Sequence[Size], padded_size: Size, declared: Collection[str]
) -> list[Target]:
    """Returns the targets with the same number of objects each, of which `is_padding` marks those that are zeros.

    `declared` are the datasets' own fields with a row for each object. `unpadded_size` has an image's one of `sizes`
    as a tensor, since a graph would be compiled anew for other plain numbers.
    """
    counts = [len(target["boxes"]) for target in targets]
    rows = padded_rows(max(counts))
    padded = [
        {**target, "is_padding": torch.arange(rows) >= count, "unpadded_size": torch.tensor(size)}
        for target, count, size in zip(targets, counts, sizes, strict=True)
    ]
    for field in {*PER_OBJECT, *declared} - {"masks", "polygons"}:
        holders = [target for target in padded if field in target]
        values = [_as_numbers(target[field]) for target in holders]
        tensors = [each for each in values if each is not None]
        if not tensors or len(tensors) < len(values):
            continue
        like = max(tensors, key=len)  # an image with no objects may not know the shape and the type of a row
        for target, own in zip(holders, tensors, strict=True):
            target[field] = like.new_zeros(rows, *like.shape[1:])
            target[field][: len(own)] = own if len(own) else like[:0]
    points = padded_points(max((each["polygons"].shape[1] for each in targets if "polygons" in each), default=0))
    for target in padded:
        if "masks" in target:
            _pad_masks(target, rows, points, padded_size)
    return padded


def padded_rows(objects: int) -> int:
    """Returns the rows of each target, in a batch whose fullest image has that many objects."""
    return _doubled(_FEWEST_ROWS, objects)


def padded_points(points: int) -> int:
    """Returns the rows of each object's polygons, in a batch whose longest outline has that many points."""
    return _doubled(_FEWEST_POINTS, points)


def trim_masks(target: Target, size: Size) -> Target:
    """Returns a padded target for a micro-batch whose images are padded to a smaller `size`."""
    if "packed_masks" not in target:
        return target
    return target | {"packed_masks": target["packed_masks"][:, : size[0], : size[1]].contiguous()}


def _pad_masks(target: Target, rows: int, points: int, size: Size) -> None:
    """Replaces the target's `masks` by `packed_masks` and `has_mask`, and pads its `polygons`, or adds empty ones.

    Object g is bit g % 8 of plane g // 8. With a byte for each, 128 masks of 800 × 1344 pixels would take 138 MB.
    """
    masks = target.pop("masks").numpy()
    height, width = masks.shape[1:]
    planes, has_mask = np.zeros((rows // 8, *size), np.uint8), torch.zeros(rows, dtype=torch.bool)
    for row, mask in enumerate(masks):
        planes[row // 8, :height, :width] |= (mask > 0).view(np.uint8) << row % 8
        has_mask[row] = bool(mask.any())
    # RoIAlign repeats a map's last row and column for half a pixel, where it would now read the padding.
    planes[:, height : height + 1] = planes[:, height - 1 : height]
    planes[:, :, width : width + 1] = planes[:, :, width - 1 : width]
    own, polygons = target.get("polygons", torch.zeros(0, 0, 3)), torch.zeros(rows, points, 3)
    polygons[: own.shape[0], : own.shape[1]] = own
    target |= {"packed_masks": torch.from_numpy(planes), "has_mask": has_mask, "polygons": polygons}


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _as_numbers(values: Any) -> Tensor | None:
    """Returns a field as a tensor, or None if it holds something else, such as text."""
    try:
        return torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        return None
