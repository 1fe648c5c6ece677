"""Greedy NMS as a Triton kernel. One program takes one group of one image, a tile of boxes at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def suppress(boxes: Tensor, ends: Tensor, threshold: float) -> Tensor:
    """Returns int8 (N, A), which is 1 for those of (N, A, 4) `boxes` that NMS keeps.

    Group g of an image is its rows from `ends[g]` up to `ends[g + 1]`, the best first. `ends` is (N, groups + 1).
    """
    kept = boxes.new_zeros(boxes.shape[:2], dtype=torch.int8)
    if kept.numel():
        with torch.cuda.device_of(boxes):
            nms_kernel[len(boxes), ends.shape[1] - 1](
                *(boxes.contiguous(), ends.contiguous(), kept, boxes.shape[1], float(threshold)),
                TILE=64,
                num_warps=8,
                enable_fp_fusion=False,
            )
    return kept


@triton.jit
def nms_kernel(boxes, ends, kept, count, threshold, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    image = tl.program_id(0).to(tl.int64)
    boxes += image * count * 4
    kept += image * count
    ends += image * (tl.num_programs(1) + 1) + tl.program_id(1)
    start, end = tl.load(ends).to(tl.int32), tl.load(ends + 1).to(tl.int32)
    lane = tl.arange(0, TILE)
    for tile in range(start, end, TILE):
        rows = tile + lane
        is_inside = rows < end
        is_free = is_inside.to(tl.int32)
        for earlier in range(start, tile, TILE):
            others = earlier + lane
            was_kept = tl.load(kept + others).to(tl.int32)
            is_free &= 1 - tl.max(_overlaps(boxes, others, rows, end, threshold) & was_kept[:, None], 0)

        # Within the tile, each round settles at least one more box. A few rounds usually settle all.
        suppresses = _overlaps(boxes, rows, rows, end, threshold) & (lane[:, None] < lane[None, :]).to(tl.int32)
        is_kept = is_free
        changes = tl.sum(is_free, 0)
        while changes > 0:
            before = is_kept
            is_kept = is_free & (1 - tl.max(suppresses & before[:, None], 0))
            changes = tl.sum(is_kept ^ before, 0)
        tl.store(kept + rows, is_kept.to(tl.int8), is_inside)
        tl.debug_barrier()  # other threads read this for the next tile


@triton.jit
def _overlaps(boxes, first, second, end, threshold):  # type: ignore[no-untyped-def]
    """Returns int32 (first, second), which is 1 where the IoU of those two rows is over the threshold."""
    left, top, right, bottom = _corners(boxes, first[:, None], end)
    other_left, other_top, other_right, other_bottom = _corners(boxes, second[None, :], end)
    width = tl.maximum(tl.minimum(right, other_right) - tl.maximum(left, other_left), 0.0)
    height = tl.maximum(tl.minimum(bottom, other_bottom) - tl.maximum(top, other_top), 0.0)
    shared = width * height
    union = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top) - shared
    return (tl.div_rn(shared, tl.where(shared > 0, union, 1.0)) > threshold).to(tl.int32)


@triton.jit
def _corners(boxes, rows, end):  # type: ignore[no-untyped-def]
    own, is_inside = boxes + rows * 4, rows < end
    left, top = tl.load(own, is_inside, 0.0), tl.load(own + 1, is_inside, 0.0)
    return left, top, tl.load(own + 2, is_inside, 0.0), tl.load(own + 3, is_inside, 0.0)
