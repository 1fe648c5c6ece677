"""A detection sample's target on its way through the transforms.

Transforms get torchvision's tv_tensors, by which its own know what to move. The model gets plain tensors. An
index's masks stay Outlines for as long as the transforms can take those.
"""

from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from framework.data.transforms.outlines import Outlines, with_bitmaps
from framework.errors import UserError

Target = dict[str, Any]
Size = tuple[int, int]

_MIN_SIDE = 0.01  # in pixels
_PER_OBJECT = ("boxes", "labels", "masks", "polygons", "keypoints", "visibility", "iscrowd", "area", "difficult")


def check_target(target: Any, size: Size) -> Target:
    """Returns a copy of a dataset's target as plain tensors, with boxes as corners."""
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        given = f"has the keys {list(target)}" if isinstance(target, Mapping) else f"is a {type(target).__name__}"
        raise UserError(f"a detector's target is a dict with `boxes` and `labels`, but this one {given}.")
    target = dict(target)
    if isinstance(target["boxes"], tv_tensors.BoundingBoxes):
        target["boxes"] = functional.convert_bounding_box_format(target["boxes"], new_format="XYXY")
    count = len(target["boxes"])
    labels = _tensor(target["labels"])
    if labels.is_floating_point() and count:
        raise UserError(f"its labels are {labels.dtype}, not integers.")
    target["labels"] = labels.long()
    forms: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "boxes": (torch.float32, (4,)),
        "labels": (torch.int64, ()),
        "masks": (torch.uint8, size),
        "keypoints": (torch.float32, (-1, 3)),
        "iscrowd": (torch.bool, ()),
    }
    if isinstance(target.get("masks"), Outlines):
        del forms["masks"]
    for key in forms.keys() & target.keys():
        dtype, each = forms[key]
        values = _tensor(target[key])
        values = (values > 0.5).to(dtype) if key == "masks" else values.to(dtype)
        each = (values.shape[1] if values.ndim > 1 else 0, 3) if key == "keypoints" else each
        if values.shape != (count, *each) and (count or len(values)):
            raise UserError(f"its `{key}` have the shape {tuple(values.shape)}, where {(count, *each)} is expected.")
        target[key] = values.reshape(count, *each)
    boxes = target["boxes"]
    if not boxes.isfinite().all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise UserError(f"its boxes are not all x1, y1, x2, y2 with the lower values first: {boxes[:3].tolist()}.")
    return target


def wrap_target(target: Any, size: Size, per_object: Collection[str] = ()) -> Target:
    """Returns a dataset's target as the transforms get it, without its crowd regions."""
    target = check_target(target, size)
    if "iscrowd" in target:
        target = _select_objects(target, ~target["iscrowd"], per_object)
    if "keypoints" in target:
        target["visibility"] = target["keypoints"][..., 2]
        target["keypoints"] = target["keypoints"][..., :2]
        # A right angle. Whatever the transforms are, it turns the other way after an odd number of mirrorings.
        height, width = size
        target["handedness"] = torch.tensor([[1.0, 1.0], [2.0, 1.0], [1.0, 2.0]]) * torch.tensor([width, height]) / 3
    return _wrap(target, size, "soft")


def rasterise_masks(target: Target) -> Target:
    """Returns the target for a transform that needs its masks as pixels."""
    masks = target.get("masks")
    return target | {"masks": tv_tensors.Mask(masks.bitmaps())} if isinstance(masks, Outlines) else target


def check_transformed(before: Target, after: Any, old_size: Size, size: Size) -> Target:
    """Checks that a transform has taken everything along, and wraps again what it has left as plain tensors."""
    if not isinstance(after, Mapping) or not before.keys() <= after.keys():
        raise UserError(f"a transform has to return a dict with the keys that it was given: {list(before)}.")
    target = dict(after)
    for key in ("boxes", "keypoints"):
        if size != old_size and key in target and getattr(target[key], "canvas_size", size) != size:
            raise UserError(
                f"a transform changed the image's size from {old_size} to {size}, but not its `{key}`. Move them "
                "with torchvision.transforms.v2, or return them as a plain tensor for the new size."
            )
    if "masks" in target and tuple(target["masks"].shape[-2:]) != size:
        raise UserError(f"after a transform the image's size is {size}, and its masks' {target['masks'].shape[-2:]}.")
    counts = {key: len(target[key]) for key in ("boxes", "labels", "masks", "keypoints", "visibility") if key in target}
    if len(set(counts.values())) > 1:
        raise UserError(f"a transform left different numbers of {counts}. Empty boxes are dropped for you.")
    if "visibility" in target:
        # Now, because padding could bring a point that has been cut off back onto the canvas.
        points = _tensor(target["keypoints"])
        target["visibility"] = target["visibility"] * _inside(points, size)
    return _wrap(target, size, getattr(before["boxes"], "clamping_mode", "soft"))


def unwrap_target(
    target: Target, size: Size, flip_pairs: Sequence[tuple[int, int]], per_object: Collection[str] = ()
) -> Target:
    """Returns the target as the model gets it, without the objects that have left the image.

    Left and right keypoints change places if the image has been mirrored.
    """
    if isinstance(target.get("masks"), Outlines):
        target = with_bitmaps(target) | {"polygons": target["masks"].polygons()}
    target = {key: _tensor(value) if isinstance(value, Tensor) else value for key, value in target.items()}
    limits = torch.tensor(size[::-1], dtype=torch.float32)
    boxes = target["boxes"] = target["boxes"].float().clamp(min=0).minimum(limits.repeat(2))
    if "keypoints" in target:
        points = target["keypoints"]
        visibility = target.pop("visibility") * _inside(points, size)
        keypoints = torch.cat([points, visibility[..., None]], -1) * (visibility > 0)[..., None]
        corner, *ends = target.pop("handedness")
        if len(keypoints) and torch.det(torch.stack(ends) - corner) < 0:
            order = list(range(keypoints.shape[1]))
            for first, second in flip_pairs:
                order[first], order[second] = second, first
            keypoints = keypoints[:, order]
        target["keypoints"] = keypoints
    return _select_objects(target, (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(1), per_object)


def _inside(points: Tensor, size: Size) -> Tensor:
    return ((points >= 0) & (points <= points.new_tensor(size[::-1]))).all(-1)


def _tensor(values: Any) -> Tensor:
    return values.as_subclass(Tensor) if isinstance(values, Tensor) else torch.from_numpy(np.array(values, ndmin=1))


def _wrap(target: Target, size: Size, clamping_mode: str | None) -> Target:
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = functional.convert_bounding_box_format(boxes, new_format="XYXY")
    target["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, clamping_mode=clamping_mode)
    if "masks" in target and not isinstance(target["masks"], Outlines):
        target["masks"] = tv_tensors.Mask(target["masks"])
    for key in {"keypoints", "handedness"} & target.keys():
        target[key] = tv_tensors.KeyPoints(target[key], canvas_size=size)
    return target


def _select_objects(target: Target, kept: Tensor, declared: Collection[str]) -> Target:
    """Returns the target with only some objects. `declared` are the dataset's own fields with an entry for each."""
    rows, target = kept.nonzero()[:, 0].tolist(), dict(target)
    for key in target.keys() & {*_PER_OBJECT, *declared}:
        values = target[key]
        if key in declared and (not isinstance(values, Sized) or len(values) != len(kept)):
            raise UserError(
                f"its `{key}` is among `per_object_fields`, but has no entry for each of {len(kept)} boxes."
            )
        if len(rows) < len(kept):
            target[key] = values[rows] if isinstance(values, Tensor | np.ndarray) else [values[row] for row in rows]
    return target
