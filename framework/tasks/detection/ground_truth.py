"""A test image's ground truth, which stays in the image's own pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.annotations.boxes import from_corners
from framework.annotations.ground_truth import Truth
from framework.annotations.masks import encode, rle_area
from framework.data.inverse_transform import InverseTransform
from framework.data.transforms.outlines import with_bitmaps
from framework.tasks.detection.dataset import IndexedTarget
from framework.tasks.detection.targets import check_target
from framework.tasks.task import SampleInfo


@dataclass(frozen=True)
class TestTarget:
    """The target of a test image. It is no dict, so it stays off the device."""

    inverse: InverseTransform
    truth: Truth


def ground_truth_of(info: SampleInfo) -> Truth:
    """Returns a sample's objects as evaluators get them, under its dataset's own labels.

    A target that a built-in dataset gave is scored by its index, with the crowd regions, areas and ids that training
    leaves out. That holds for a dataset that wraps or extends a built-in one too, unless it has changed the objects.
    """
    target = info.target
    if isinstance(target, IndexedTarget) and info.size == target.source.size_of(target.position):
        original = target.source.target(target.position)
        if all(_is_same(target.get(key), value) for key, value in original.items()):
            added = {key: target[key] for key in target.keys() - original.keys()}
            return target.source.truth.of_image(target.position) | _as_arrays(added)
    truth = _as_arrays(check_target(with_bitmaps(target), info.size))
    corners = truth["boxes"].astype(np.float64)
    truth["bbox"] = from_corners(corners)
    areas = truth["bbox"][:, 2:].prod(1)
    if "masks" in truth:
        truth["masks"] = [encode(mask) if mask.any() else None for mask in truth["masks"]]
        areas = [rle_area(mask) if mask else area for mask, area in zip(truth["masks"], areas, strict=True)]
    return truth | {
        "image_id": np.asarray(truth.get("image_id", info.index)).item(),
        "size": info.size,
        "area": np.asarray(truth.get("area", areas), dtype=np.float64),
        **{key: np.asarray(truth.get(key, [False] * len(corners)), dtype=bool) for key in ("iscrowd", "difficult")},
    }


def _is_same(given: Any, original: Any) -> bool:
    if isinstance(original, Tensor):
        return isinstance(given, Tensor) and torch.equal(given, original)
    return (
        type(given) is type(original) and given.packed == original.packed and (given.corners == original.corners).all()
    )


def _as_arrays(target: dict[str, Any]) -> Truth:
    return {key: value.numpy() if isinstance(value, Tensor) else value for key, value in target.items()}
