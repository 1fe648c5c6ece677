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

from framework import UserError

from .outlines import Outlines, with_bitmaps

Target = dict[str, Any]
Truth = dict[str, Any]  # an image's ground truth, as evaluators get it
Size = tuple[int, int]
Sample = tuple[Any, Any]  # a (C, H, W) image, or a tuple of such views, and its target

# The keys for LVIS's evaluation: the labels known to be absent from an image, and those not exhaustively annotated.
CHECKED_LABELS = ("absent_labels", "partial_labels")

_MIN_SIDE = 0.01  # in pixels
PER_OBJECT = (
    *("boxes", "labels", "masks", "polygons", "contours", "keypoints", "visibility"),
    *("iscrowd", "area", "difficult"),
)
# The key under which a target names its DATASETS.OBJECT_FIELDS, while it goes through the transforms.
FIELD_NAMES = "object_fields"


def size_of(image: Any) -> Size:
    """Returns the (height, width) of an image, or of the first of its views."""
    height, width = (image[0] if isinstance(image, tuple) else image).shape[-2:]
    return height, width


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


def wrap_target(
    target: Any, size: Size, per_object: Collection[str] = (), fields: Collection[str] = (), has_sides: bool = False
) -> Target:
    """Returns a dataset's target as the transforms get it, without its crowd regions.

    `fields` are DATASETS.OBJECT_FIELDS, and `has_sides` says that some of their values change in a mirror.
    """
    target = check_target(target, size)
    if fields:
        target |= {name: _tensor(target[name]) for name in fields if name in target} | {FIELD_NAMES: tuple(fields)}
    if has_sides:
        target["handedness"] = None
    if "iscrowd" in target:
        target = select_objects(target, ~target["iscrowd"], per_object)
    if "keypoints" in target:
        target["visibility"] = target["keypoints"][..., 2]
        target["keypoints"] = target["keypoints"][..., :2]
    return _wrap(target, size, "soft")


def rasterise_masks(target: Target) -> Target:
    """Returns the target for a transform that needs its masks as pixels."""
    masks = target.get("masks")
    return target | {"masks": tv_tensors.Mask(masks.bitmaps())} if isinstance(masks, Outlines) else target


def check_transformed(
    before: Target,
    after: Any,
    old_size: Size,
    size: Size,
    flip_pairs: Sequence[tuple[int, int]],
    mirrored_codes: Mapping[str, Tensor] | None = None,
) -> Target:
    """Checks that a transform has taken everything along, and wraps again what it has left as plain tensors.

    Left and right keypoints change places if it has mirrored the image, and fields change by `mirrored_codes`.
    """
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
    # Now, because padding could bring a point that has been cut off back onto the canvas.
    target = hide_outside_keypoints(target, size)
    if "handedness" in target and _is_mirrored(target):
        target |= {name: codes[target[name].long()] for name, codes in (mirrored_codes or {}).items()}
        if len(target.get("keypoints", ())):
            order = mirrored_order(target["keypoints"].shape[1], flip_pairs)
            target |= {key: _tensor(target[key])[:, order] for key in ("keypoints", "visibility")}
    return _wrap(target, size, getattr(before["boxes"], "clamping_mode", "soft"))


def mirrored_order(count: int, flip_pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the order that `count` keypoints have in a mirror."""
    order = list(range(count))
    for first, second in flip_pairs:
        order[first], order[second] = second, first
    return order


def _is_mirrored(target: Target) -> bool:
    corner, *ends = _tensor(target["handedness"])
    return bool(torch.det(torch.stack(ends) - corner) < 0)


def hide_outside_keypoints(target: Target, size: Size) -> Target:
    """Returns the target with the keypoints that are not on an image of `size` marked as not labelled."""
    if "visibility" not in target:
        return target
    return target | {"visibility": target["visibility"] * _inside(_tensor(target["keypoints"]), size)}


def unwrap_target(target: Target, size: Size, per_object: Collection[str] = ()) -> Target:
    """Returns the target as the model gets it, without the objects that have left the image."""
    if isinstance(target.get("masks"), Outlines):
        target = with_bitmaps(target) | {"polygons": target["masks"].polygons()}
    target = {key: _tensor(value) if isinstance(value, Tensor) else value for key, value in target.items()}
    limits = torch.tensor(size[::-1], dtype=torch.float32)
    boxes = target["boxes"] = target["boxes"].float().clamp(min=0).minimum(limits.repeat(2))
    if "keypoints" in target:
        points = target["keypoints"]
        visibility = target.pop("visibility") * _inside(points, size)
        target["keypoints"] = torch.cat([points, visibility[..., None]], -1) * (visibility > 0)[..., None]
    target = select_objects(target, (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(1), per_object)
    return {key: value for key, value in target.items() if key not in ("handedness", FIELD_NAMES)}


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
    if "keypoints" in target or "handedness" in target:
        # A right angle. Whatever a transform does, that turns the other way if the image is mirrored.
        angle = torch.tensor([[1.0, 1.0], [2.0, 1.0], [1.0, 2.0]]) * torch.tensor(size[::-1]) / 3
        target["handedness"] = tv_tensors.KeyPoints(angle, canvas_size=size)
    if "keypoints" in target:
        target["keypoints"] = tv_tensors.KeyPoints(target["keypoints"], canvas_size=size)
    return target


def select_objects(target: Target, kept: Tensor, declared: Collection[str]) -> Target:
    """Returns the target with only some objects. `declared` are the dataset's own fields with an entry for each."""
    rows, target = kept.nonzero()[:, 0].tolist(), dict(target)
    declared = {*declared, *target.get(FIELD_NAMES, ())}
    for key in target.keys() & {*PER_OBJECT, *declared}:
        values = target[key]
        if key in declared and (not isinstance(values, Sized) or len(values) != len(kept)):
            raise UserError(
                f"its `{key}` is among `per_object_fields`, but has no entry for each of {len(kept)} boxes."
            )
        if len(rows) < len(kept):
            target[key] = _select_rows(values, rows)
    return target


def join_objects(targets: Sequence[Target], declared: Collection[str]) -> Target:
    """Returns the first target with the objects of all, which are on images of one size."""
    joined, declared = dict(targets[0]), {*declared, *targets[0].get(FIELD_NAMES, ())}
    for key in joined.keys() & {*PER_OBJECT, *declared}:
        if key in declared and not all(key in each for each in targets):
            raise UserError(f"its `{key}` is among `per_object_fields`, but another training set's objects lack that.")
        # Only the likes of `iscrowd` can be missing.
        joined[key] = _concatenate(
            [each.get(key, torch.zeros_like(each["labels"], dtype=torch.bool)) for each in targets]
        )
    return joined


def per_object_fields(dataset: Any) -> Sequence[str]:
    """Returns the dataset's further fields that have an entry for each box."""
    fields = getattr(dataset, "per_object_fields", ())
    return [fields] if isinstance(fields, str) else fields


def _select_rows(values: Any, rows: list[int]) -> Any:
    if isinstance(values, Outlines):
        return values.select(rows)
    if isinstance(values, tv_tensors.TVTensor):
        return tv_tensors.wrap(values[rows], like=values)
    return values[rows] if isinstance(values, Tensor | np.ndarray) else [values[row] for row in rows]


def _concatenate(parts: list[Any]) -> Any:
    if all(isinstance(part, Outlines) for part in parts):
        return Outlines.concatenate(parts)
    if not isinstance(parts[0], Tensor | Outlines):
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [each for part in parts for each in part]
    tensors = [part.bitmaps() if isinstance(part, Outlines) else _tensor(part) for part in parts]
    # An image with no objects may not know the shape that the others' have.
    return torch.cat([each for each in tensors if len(each)] or tensors[:1])
