"""Mapping a detector's predictions from the pixels of its input back to those of the image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from framework import ImageBatch, InverseTransform, UserError, rle

Detections = dict[str, Any]


def postprocess(
    predictions: Any, images: ImageBatch, inverses: list[InverseTransform], num_classes: int
) -> list[Detections]:
    """Maps predictions, which are on the CPU, from the input's pixels to the original images'.

    Masks become RLE, which is small enough to send to another process.
    """
    if not isinstance(predictions, list | tuple) or len(predictions) != len(inverses):
        raise UserError(
            f"In evaluation a detector returns a list with a dict for each of the {len(inverses)} images, "
            f"not this {type(predictions).__name__}."
        )
    padded = (images.tensors.shape[-2], images.tensors.shape[-1])
    return [
        _map_back(_check(found, num_classes), inverse, (size, padded))
        for found, inverse, size in zip(predictions, inverses, images.sizes, strict=True)
    ]


def gather_rows(found: Sequence[Detections], sources: Sequence[tuple[int, int]]) -> Detections:
    """Returns the detections that `sources` name, each by its place in `found` and its row there.

    An output that has no entry for each detection is left out.
    """
    sample, gathered = found[sources[0][0] if sources else 0], dict[str, Any]()
    for key, values in sample.items():
        if values.shape[:1] == sample["boxes"].shape[:1] if isinstance(values, Tensor) else isinstance(values, list):
            rows = [found[number][key][row] for number, row in sources]
            gathered[key] = (torch.stack(rows) if isinstance(values, Tensor) else rows) if rows else values[:0]
    return gathered


def _check(found: Any, num_classes: int) -> Detections:
    if not isinstance(found, Mapping) or not all(
        isinstance(found.get(key), Tensor) for key in ("boxes", "labels", "scores")
    ):
        raise UserError("In evaluation a detector returns for each image a dict of tensors: boxes, labels and scores.")
    count = len(found["boxes"])
    forms = {"boxes": (4,), "labels": (), "scores": ()}
    for key in found.keys() & {*forms, "masks", "box_masks", "keypoints"}:
        shape = tuple(found[key].shape)
        if shape[:1] != (count,) or (count and shape[1:] != forms.get(key, shape[1:])):
            raise UserError(f"The detector predicted {count} boxes of four values, but `{key}` has the shape {shape}.")
        if key not in ("masks", "labels") and not found[key].isfinite().all():
            raise FloatingPointError(f"The model's {key} are not finite in evaluation.")
    if wrong := [label for label in found["labels"].tolist() if label not in range(num_classes)]:
        raise UserError(
            f"The detector predicted the label {wrong[0]}, but labels run from 0 to {num_classes - 1}, "
            "with none for the background."
        )
    return dict(found)


def _map_back(found: Detections, inverse: InverseTransform, input_sizes: tuple[tuple[int, int], ...]) -> Detections:
    boxes = inverse.points(found["boxes"].float().reshape(-1, 4))
    found |= {
        "boxes": boxes.clamp(min=0).minimum(torch.tensor(inverse.size[::-1] * 2)),
        "labels": found["labels"].long(),
    }
    if "keypoints" in found and len(boxes):
        points = found["keypoints"].float()
        flags = points[..., 2:] if points.shape[-1] == 3 else torch.ones_like(points[..., :1])
        found["keypoints"] = torch.cat([inverse.points(points[..., :2]), flags], -1)
    if "box_masks" in found:
        found["masks"] = [_paste(*pair, inverse.size) for pair in zip(found.pop("box_masks"), boxes, strict=True)]
    elif "masks" in found:
        size = tuple(found["masks"].shape[-2:])
        if len(boxes) and size not in input_sizes:
            raise UserError(f"The detector's masks have the size {size}, and not its input's, {input_sizes[0]}.")
        whole = inverse.points(torch.tensor([0.0, 0.0, *size[::-1]])) if len(boxes) else boxes
        found["masks"] = [_paste(mask, whole, inverse.size) for mask in found["masks"]]
    return found


def _paste(mask: Tensor, box: Tensor, size: tuple[int, int]) -> rle.Rle:
    """Returns a mask from probabilities that span `box`. They are resampled once, at the image's own pixels."""
    x1, y1, x2, y2 = box.tolist()
    left, right = max(math.floor(x1), 0), min(math.ceil(x2), size[1])
    top, bottom = max(math.floor(y1), 0), min(math.ceil(y2), size[0])
    bitmap = np.zeros(size, dtype=np.uint8, order="F")
    if x1 < x2 and y1 < y2 and left < right and top < bottom:
        xs = (torch.arange(left, right) + 0.5 - x1) / (x2 - x1) * 2 - 1
        ys = (torch.arange(top, bottom) + 0.5 - y1) / (y2 - y1) * 2 - 1
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="ij"), -1)
        columns = functional.grid_sample(mask.float().reshape(1, 1, *mask.shape[-2:]), grid[None], align_corners=False)
        bitmap[top:bottom, left:right] = (columns[0, 0] >= 0.5).numpy().T
    return rle.encode(bitmap)
