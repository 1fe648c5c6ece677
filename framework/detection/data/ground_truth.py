"""A test image's ground truth, which stays in the image's own pixels."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from framework import InverseTransform, SampleInfo, UserError, rle

from .dataset import DetectionDataset
from .origin import find_origins
from .outlines import Outlines, with_bitmaps
from .targets import Truth, check_target, per_object_fields


@dataclass(frozen=True)
class TestTarget:
    """The target of a test image. It is no dict, so it stays off the device."""

    inverse: InverseTransform
    truth: Truth


def ground_truth_of(info: SampleInfo, fields: Collection[str] = ()) -> Truth:
    """Returns a sample's objects as evaluators get them, under its dataset's own labels.

    A target that a built-in dataset gave is scored by its index, with the crowd regions, areas and ids that training
    leaves out. That holds for a dataset that wraps or extends a built-in one too, unless it has changed the objects.
    A change to the objects' further `fields` alone does not count as that.
    """
    target = check_target(info.target, info.size)
    origins = [each for each in find_origins(info) if each.dataset.truth.size(each.position) == info.size]
    for origin in origins:
        original = DetectionDataset.target(origin.dataset, origin.position)  # a subclass's own may change the objects
        original = {key: value for key, value in original.items() if key not in fields}
        is_same = all(key in target and _is_same(target[key], value) for key, value in original.items())
        if is_same and _keeps_labels(info.dataset, origin.dataset.truth.classes):
            added = _as_arrays({key: value for key, value in target.items() if key not in original})
            truth = origin.dataset.truth.of_image(origin.position)
            for name in truth.keys() & set(fields) - {"difficult"}:
                if not _has_form_of(added.get(name), truth[name]):
                    del truth[name]
            if "difficult" in fields:  # as a field it is -1 where it is missing, which is not difficult
                added.pop("difficult", None)
            return _add_fields(truth, added, {*per_object_fields(info.dataset), *fields})
    truth = _as_arrays(target)
    truth["bbox"] = box_convert(target["boxes"].double(), "xyxy", "xywh").numpy()
    areas, unflagged = truth["bbox"][:, 2:].prod(1), [False] * len(truth["bbox"])
    if "masks" in truth:
        areas = [rle.area(mask) if mask else area for mask, area in zip(truth["masks"], areas, strict=True)]
    image_id = origins[0].dataset.index.image_id(origins[0].position) if origins else info.index
    return truth | {
        "image_id": truth.get("image_id", image_id),
        "size": info.size,
        "area": np.asarray(truth.get("area", areas), dtype=np.float64),
        **{key: np.asarray(truth.get(key, unflagged)) > 0 for key in ("iscrowd", "difficult")},
    }


def _has_form_of(values: Any, original: np.ndarray) -> bool:
    """Tells whether a field is still as the index gives it, so that the crowd regions' values fit among its own."""
    return isinstance(values, np.ndarray) and values.dtype == original.dtype and values.ndim == original.ndim


def _is_same(given: Any, original: Tensor | Outlines) -> bool:
    """Tells whether a field is the index's, in whatever form. Converting a box's format and back rounds it."""
    if not len(original):
        return not len(given)
    if isinstance(original, Tensor):
        return given.shape == original.shape and torch.allclose(given, original, rtol=1e-6, atol=1e-3)
    if isinstance(given, Outlines):
        places = ((given.corners, original.corners), (given.windows, original.windows))
        return list(given.segmentations) == list(original.segmentations) and all(
            np.array_equal(*pair) for pair in places
        )
    return torch.equal(given, original.bitmaps())


def _keeps_labels(dataset: Any, classes: list[str]) -> bool:
    """Tells whether the index's labels, such as a crowd region's, mean the same in a dataset that may rename them."""
    own = list(getattr(dataset, "classes", classes))[: len(classes)]
    if len(own) < len(classes):
        return False
    return {name for name, theirs in zip(own, classes, strict=True) if name != theirs}.isdisjoint(classes)


def _add_fields(truth: Truth, added: Truth, declared: Collection[str]) -> Truth:
    """Returns an index's ground truth with a dataset's further fields.

    The dataset has not seen the crowd regions. In a field for each object they get the index's value, zero or None.
    """
    count, rows = len(truth["iscrowd"]), np.flatnonzero(~truth["iscrowd"])
    for key in added.keys() & {"area", "iscrowd", "difficult", "masks", "keypoints", *declared}:
        values = added[key]
        if np.isscalar(values) or getattr(values, "ndim", 1) == 0 or len(values) != len(rows):
            raise UserError(f"its `{key}` has no entry for each of {len(rows)} boxes.")
        if key in truth or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf"):
            added[key] = truth[key].copy() if key in truth else np.zeros((count, *np.shape(values)[1:]), values.dtype)
            added[key][rows] = values
        else:
            entries = iter(added[key])
            added[key] = [None if is_crowd else next(entries) for is_crowd in truth["iscrowd"]]
    return truth | added | {key: truth[key] for key in ("bbox", "size")}


def _as_arrays(target: dict[str, Any]) -> Truth:
    """Returns a target's fields with arrays for its tensors, and RLEs for its masks."""
    truth = {key: value.numpy() if isinstance(value, Tensor) else value for key, value in with_bitmaps(target).items()}
    if "masks" in truth:
        truth["masks"] = [rle.encode(mask) if mask.any() else None for mask in truth["masks"]]
    if "image_id" in truth:
        truth["image_id"] = np.asarray(truth["image_id"]).item()
    return truth
