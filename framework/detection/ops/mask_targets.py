"""The targets of a mask head: each region's object, on a grid that spans the region."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from framework import host_copy, rle

from .boxes import to_device
from .operators import define_operator, uses_kernel

_MIN_SIDE = 0.1  # in pixels. Detectron2 stretches no region by more than this one


def mask_targets(
    boxes: Tensor,
    images: Tensor,
    matches: Tensor,
    masks: Sequence[Tensor | None],
    polygons: Sequence[Tensor | None] | None,
    side: int,
    is_packed: bool = False,
) -> Tensor:
    """Returns (R, S, S): the share of each cell that the region's object covers or, with `polygons`, 0 or 1.

    Polygons are rasterised by pycocotools' rule, as in Detectron2. If one region's object has none, as after
    `copy_paste` or with an RLE, all regions of that image are sampled from its masks.

    Args:
        boxes: (R, 4).
        images: (R,), the image that each region is in, in ascending order.
        matches: (R,), the index of its object within that image. A row with a negative one gets zeros.
        masks: each image's (G, H, W), or None if all its objects have polygons.
        polygons: each image's (G, P, 3), as in a target, or None.
        is_packed: `masks` are (G / 8, H, W), with object g in bit g % 8 of plane g // 8.
    """
    no_masks, no_points = boxes.new_zeros(0, 1, 1, dtype=torch.uint8), boxes.new_zeros(0, 0, 3)
    bitmaps = [no_masks if each is None else each for each in masks]
    points = [no_points if each is None else each for each in polygons or [None] * len(masks)]
    if uses_kernel("mask_targets", boxes.device):
        make = mask_targets_by_kernels
    else:
        make = _waiting_operator if torch.compiler.is_compiling() else mask_targets_by_host
    shares = make(boxes.detach(), images, matches, bitmaps, points, side, is_packed)
    return shares if polygons is None else (shares >= 0.5).to(shares.dtype)


def mask_targets_by_host(
    boxes: Tensor,
    images: Tensor,
    matches: Tensor,
    masks: list[Tensor],
    polygons: list[Tensor],
    side: int,
    is_packed: bool = False,
) -> Tensor:
    """Returns the shares of `mask_targets`, after one wait. An image with no masks or polygons has empty ones."""
    host_boxes, host_images, host_matches, polygons = host_copy((boxes, images, matches, polygons))
    shares = boxes.new_zeros(len(boxes), side, side)
    counts = host_images.bincount(minlength=len(masks)).tolist()
    for image, (end, count) in enumerate(zip(np.cumsum(counts).tolist(), counts, strict=True)):
        rows = slice(end - count, end)
        (real,) = torch.where(host_matches[rows] >= 0)
        if not len(real):
            continue
        points = polygons[image][host_matches[rows][real]].numpy() if len(polygons[image]) else None
        places = to_device(real + rows.start, matches)
        if points is not None and (points[..., 2].any(1).all() or not len(masks[image])):
            shares[places] = to_device(_rasterise(points, host_boxes[rows][real].numpy(), side), shares)
        elif len(masks[image]):
            own = _unpack(masks[image], int(host_matches[rows].max()) + 1) if is_packed else masks[image]
            shares[places] = _sample(own, matches[places], boxes[places], side)
    return shares


def mask_targets_by_kernels(
    boxes: Tensor,
    images: Tensor,
    matches: Tensor,
    masks: list[Tensor],
    polygons: list[Tensor],
    side: int,
    is_packed: bool = False,
) -> Tensor:
    """Works as `mask_targets_by_host` does, with no wait. The kernels leave zeros in a row whose index is -1."""
    is_real = matches >= 0
    objects, points = (max(each.shape[axis] for each in polygons) for axis in (0, 1))
    if not objects or not points:
        return _sample_operator(masks, boxes, images.where(is_real, -1), matches, side, is_packed)
    padded = [functional.pad(each, (0, 0, 0, points - each.shape[1], 0, objects - each.shape[0])) for each in polygons]
    table = torch.cat(padded)
    rows = (images * objects + matches).where(is_real & (matches < objects), -1)
    lacks_polygons = is_real & ((rows < 0) | (table[:, 0, 2][rows] == 0))
    is_sampled = torch.zeros_like(is_real)
    if with_masks := [image for image, each in enumerate(masks) if len(each)]:
        is_in_image = torch.stack([images == image for image in with_masks])
        is_sampled = is_real & (is_in_image & (is_in_image & lacks_polygons).any(1, keepdim=True)).any(0)
    drawn = _rasterise_operator(table, boxes, rows.where(~is_sampled, -1), side)
    return drawn + _sample_operator(masks, boxes, images.where(is_sampled, -1), matches, side, is_packed)


def _unpack(planes: Tensor, count: int) -> Tensor:
    """Returns the first `count` of the masks that are the bits of (G / 8, H, W) planes."""
    rows = torch.arange(count, device=planes.device)
    return planes[rows // 8] >> (rows % 8).to(planes.dtype)[:, None, None] & 1


def _sample(masks: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Returns (R, S, S): the share of each cell of each box that its object covers, of an image's (G, H, W) masks."""
    # RoIAlign reads a mask as if pixel i were centred on i. Its centre is at i + 0.5.
    rois = torch.cat([objects[:, None].to(boxes), boxes - 0.5], 1)
    # Calls the operator, whose forward pass is deterministic. With DETERMINISTIC, torchvision's wrapper would
    # take R × S² × H × W samples in Python instead.
    return torch.ops.torchvision.roi_align(masks[:, None].to(rois), rois, 1.0, side, side, -1, False)[:, 0]


def _rasterise(points: NDArray[np.float32], boxes: NDArray[np.float32], side: int) -> NDArray[np.uint8]:
    """Returns (R, S, S): each region's polygons, (R, P, 3) as in a target, drawn on a grid that spans its box."""
    scales = side / np.maximum(boxes[:, 2:] - boxes[:, :2], _MIN_SIDE)
    places = (points[..., :2].astype(np.float64) - boxes[:, None, :2]) * scales[:, None]
    bitmaps = []
    for own, numbers in zip(places, points[..., 2], strict=True):
        parts = [own[numbers == number].ravel().tolist() for number in range(1, int(numbers.max(initial=0)) + 1)]
        bitmaps.append(rle.decode(rle.from_polygons(parts, (side, side))))
    return np.stack(bitmaps)


def _sample_by_kernel(
    masks: list[Tensor], boxes: Tensor, images: Tensor, objects: Tensor, side: int, is_packed: bool
) -> Tensor:
    from .kernels.roi_align import pool

    # Each image's masks are one level of a pyramid, with a channel.
    maps = [each[:, None] for each in masks]
    pooled = pool(maps, [1] * len(maps), boxes - 0.5, objects, images, side, 0, False, boxes.dtype, is_packed)
    return pooled[:, 0].contiguous()


def _rasterise_by_kernel(polygons: Tensor, boxes: Tensor, objects: Tensor, side: int) -> Tensor:
    from .kernels.polygons import rasterise

    return rasterise(polygons, boxes, objects, side, _MIN_SIDE)


def _grids(boxes: Tensor, side: int) -> Tensor:
    return boxes.new_empty(boxes.shape[0], side, side)


_sample_operator = define_operator(
    "sample_masks",
    _sample_by_kernel,
    lambda masks, boxes, images, objects, side, is_packed: _grids(boxes, side),
    waits=False,
)
_rasterise_operator = define_operator(
    "rasterise", _rasterise_by_kernel, lambda polygons, boxes, objects, side: _grids(boxes, side), waits=False
)
_waiting_operator = define_operator(
    "mask_targets_waiting",
    mask_targets_by_host,
    lambda boxes, images, matches, masks, polygons, side, is_packed=False: _grids(boxes, side),
    waits=True,
)
