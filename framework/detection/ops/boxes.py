"""Operations on batches of boxes, none of which waits for the device but NMS. A box is x1, y1, x2, y2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

Sizes = list[tuple[int, int]]  # each image's height and width


def to_device(values: Any, like: Tensor) -> Tensor:
    """Returns numbers from the host with the device and the dtype of `like`, and does not wait for the copy."""
    if torch.compiler.is_compiling():  # a constant of the graph, since a copy from the host cannot be captured
        return torch.tensor(values, dtype=like.dtype, device=like.device)
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def box_area(boxes: Tensor) -> Tensor:
    """Returns the (...) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def is_at_least(boxes: Tensor, side: float) -> Tensor:
    """Tells which boxes are at least `side` wide and high. One with a NaN is not."""
    return (boxes[..., 2] - boxes[..., 0] >= side) & (boxes[..., 3] - boxes[..., 1] >= side)


def pairwise_iou(objects: Tensor, boxes: Tensor) -> Tensor:
    """Returns the (N, G, A) overlaps of (N, G, 4) objects with (N, A, 4) boxes. It is 0 where either is empty."""
    first, second = objects.permute(2, 0, 1)[..., None], boxes.permute(2, 0, 1).contiguous()[:, :, None]

    def shared(axis: int) -> Tensor:
        return first[axis + 2].minimum(second[axis + 2]).sub_(first[axis].maximum(second[axis])).clamp_(min=0)

    overlap = shared(0).mul_(shared(1))
    union = (box_area(objects)[..., None] + box_area(boxes)[:, None]).sub_(overlap)
    return overlap.div_(union.clamp_(min=torch.finfo(union.dtype).tiny))


def clip_boxes(boxes: Tensor, sizes: Sequence[tuple[int, int]] | Tensor) -> Tensor:
    """Returns (N, A, 4) boxes, each cut to its own image, whose (height, width) is in `sizes`."""
    if isinstance(sizes, Tensor):
        return boxes.clamp(min=0).minimum(sizes.flip(1).repeat(1, 2)[:, None].to(boxes.dtype))
    if torch.jit.is_tracing():  # the sizes are then tensors
        return torch.stack([ops.clip_boxes_to_image(boxes[image], size) for image, size in enumerate(sizes)])
    return boxes.clamp(min=0).minimum(to_device([size[::-1] * 2 for size in sizes], boxes)[:, None])


def grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Returns the indices of the (D, 4) boxes that NMS keeps within each of the (D,) groups, the best first."""
    if torch.jit.is_tracing():
        # torchvision's exports a branch for no boxes, from which some runtimes return uninitialised memory.
        extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
        return ops.nms(boxes + (groups.to(boxes.dtype) * extent)[:, None], scores, threshold)
    if boxes.is_cpu or not len(boxes):
        return ops.batched_nms(boxes, scores, groups, threshold)
    # One call, with the groups moved apart. torchvision's own waits for a GPU twice, or once for each group.
    return ops.nms(boxes + (groups * (boxes.max() + 1))[:, None], scores, threshold)


def at_most(limit: int, values: Tensor) -> Any:
    """Returns `limit`, or the length of the last axis if that is less, in a way that a trace can follow."""
    length: Any = values.shape[-1]
    return length.minimum(torch.tensor(limit)) if torch.jit.is_tracing() else min(length, limit)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Returns, for (N, A, ...) values and (N, S) indices, each image's chosen rows: (N, S, ...)."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], indices]
