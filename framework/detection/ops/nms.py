"""Non-maximum suppression (NMS) for a whole padded batch, with a result of fixed shape."""

import torch
from torch import Tensor
from torch.nn import functional

from .boxes import grouped_nms
from .operators import define_operator, uses_kernel


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    num_groups: int,
    threshold: float,
    limit: int,
    is_real: Tensor | None = None,
) -> Tensor:
    """Returns (N, `limit`): the rows that NMS keeps of each image, the best first, and after those -1.

    Args:
        boxes: (N, A, 4).
        scores: (N, A).
        groups: (A,) or (N, A), from 0 to `num_groups` - 1. Only the boxes of one group suppress each other.
        is_real: (N, A), false for the rows that are padding. Those are not kept, and suppress nothing.
    """
    arguments = boxes.detach(), scores.detach(), groups.expand_as(scores), is_real, threshold, limit
    if uses_kernel("nms", boxes.device):
        return nms_by_kernel(*arguments, num_groups)
    return (_torchvision_operator if torch.compiler.is_compiling() else nms_by_torchvision)(*arguments)


def nms_by_torchvision(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_real: Tensor | None, threshold: float, limit: int
) -> Tensor:
    """Works as `padded_nms` does, and waits for the device for each image."""
    kept = groups.new_full((len(boxes), limit), -1)
    for image in range(len(boxes)):
        if is_real is None:
            best = grouped_nms(boxes[image], scores[image], groups[image], threshold)
        else:
            (rows,) = torch.where(is_real[image])
            best = rows[grouped_nms(boxes[image, rows], scores[image, rows], groups[image, rows], threshold)]
        kept[image, : len(best)] = best[:limit]
    return kept


def nms_by_kernel(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_real: Tensor | None, threshold: float, limit: int, num_groups: int
) -> Tensor:
    """Works as `padded_nms` does, with no wait."""
    by_score = scores.argsort(dim=1, descending=True, stable=True)
    groups = groups if is_real is None else groups.where(is_real, num_groups)  # padding goes after the last group
    groups, by_group = groups.gather(1, by_score).sort(dim=1, stable=True)
    ends = (groups[:, None] < torch.arange(num_groups + 1, device=groups.device)[:, None]).sum(2)
    ordered = boxes.float().gather(1, by_score.gather(1, by_group)[..., None].expand(-1, -1, 4))
    is_kept = _kernel_operator(ordered, ends, threshold)
    is_kept, ranks = torch.zeros_like(is_kept).scatter(1, by_group, is_kept).sort(dim=1, descending=True, stable=True)
    kept = by_score.gather(1, ranks).where(is_kept > 0, -1)[:, :limit]
    return functional.pad(kept, (0, limit - kept.shape[1]), value=-1)


def _run_kernel(boxes: Tensor, ends: Tensor, threshold: float) -> Tensor:
    from .kernels.nms import suppress

    return suppress(boxes, ends, threshold)


_kernel_operator = define_operator(
    "suppress", _run_kernel, lambda boxes, *_: boxes.new_empty(boxes.shape[:2], dtype=torch.int8), waits=False
)
_torchvision_operator = define_operator(
    "nms_waiting",
    nms_by_torchvision,
    lambda boxes, scores, groups, is_real, threshold, limit: groups.new_empty(boxes.shape[0], limit),
    waits=True,
)
