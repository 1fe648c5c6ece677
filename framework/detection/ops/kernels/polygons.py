"""Rasterises polygons in a Triton kernel, cell for cell as pycocotools does.

pycocotools rounds the points to a grid five times as fine, and walks along each edge a step at a time. Where the walk
crosses the middle of a column, the cells below change between outside and inside. The kernel finds that step for each
column at once, by the same arithmetic in fp64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rasterise(polygons: Tensor, boxes: Tensor, objects: Tensor, side: int, min_side: float) -> Tensor:
    """Returns (R, S, S) zeros and ones: the union of each object's polygons, on a grid that spans its box.

    `polygons` is (G, P, 3), as in a target. `objects` (R,) are rows of it, or -1 for none.
    """
    drawn = boxes.new_zeros(len(boxes), side, side)
    if len(boxes):
        with torch.cuda.device_of(boxes):
            polygons_kernel[lambda sizes: (triton.cdiv(len(boxes), sizes["BLOCK"]),)](
                *(polygons.float().contiguous(), boxes.float().contiguous(), objects.contiguous(), drawn),
                *(len(boxes), polygons.shape[1], min_side),
                SIDE=side,
                LANES=triton.next_power_of_2(side),
                BLOCK=1,
                enable_fp_fusion=False,  # a fused multiply-add rounds otherwise
            )
    return drawn


@triton.jit(do_not_specialize=["regions", "length"])
def polygons_kernel(  # type: ignore[no-untyped-def]
    polygons,
    boxes,
    objects,
    drawn,
    regions,
    length,
    min_side,
    SIDE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # The axes are region, row and column.
    region = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None, None]
    row, column = tl.arange(0, LANES)[None, :, None], tl.arange(0, LANES)[None, None, :]
    own = tl.load(objects + region, region < regions, -1)
    is_real = own >= 0
    points = polygons + own * length * 3
    left, x_scale = _frame(boxes + region * 4, is_real, min_side, SIDE)
    top, y_scale = _frame(boxes + region * 4 + 1, is_real, min_side, SIDE)

    part = tl.load(points + 2, is_real, 0.0)
    x, y = _on_fine_grid(points, is_real, left, x_scale), _on_fine_grid(points + 1, is_real, top, y_scale)
    first_x, first_y = x, y
    in_part = tl.zeros([BLOCK, LANES, LANES], tl.int32)
    in_any = in_part
    index = 0
    while tl.max(part) > 0:
        index += 1
        following, has_next = points + index * 3, (part > 0) & (length > index)
        next_part = tl.load(following + 2, has_next, 0.0)
        next_x = _on_fine_grid(following, has_next, left, x_scale)
        next_y = _on_fine_grid(following + 1, has_next, top, y_scale)
        is_last = next_part != part
        end_x, end_y = tl.where(is_last, first_x, next_x), tl.where(is_last, first_y, next_y)

        crosses, height = _crossing(x, y, end_x, end_y, (5 * column + 2).to(tl.float64))
        in_part ^= (crosses & (part > 0) & (height <= (5 * row + 2).to(tl.float64))).to(tl.int32)
        in_any |= tl.where(is_last, in_part, 0)
        in_part = tl.where(is_last, 0, in_part)
        first_x, first_y = tl.where(is_last, next_x, first_x), tl.where(is_last, next_y, first_y)
        x, y, part = next_x, next_y, next_part
    cells = drawn + (region.to(tl.int64) * SIDE + row) * SIDE + column
    tl.store(cells, in_any.to(drawn.dtype.element_ty), is_real & (row < SIDE) & (column < SIDE))


@triton.jit
def _frame(corner, is_real, min_side, SIDE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns, on one axis, where each box starts, and the cells for a pixel."""
    low = tl.load(corner, is_real, 0.0)
    extent = tl.maximum(tl.load(corner + 2, is_real, 0.0) - low, min_side)
    return low.to(tl.float64), tl.div_rn(tl.zeros_like(extent) + SIDE, extent).to(tl.float64)


@triton.jit
def _on_fine_grid(coordinate, exists, low, scale):  # type: ignore[no-untyped-def]
    return _round((tl.load(coordinate, exists, 0.0).to(tl.float64) - low) * scale * 5)


@triton.jit
def _round(value):  # type: ignore[no-untyped-def]
    """Rounds as pycocotools does: adds a half, and cuts towards zero."""
    return (value + 0.5).to(tl.int64).to(tl.float64)


@triton.jit
def _crossing(x, y, end_x, end_y, middle):  # type: ignore[no-untyped-def]
    """Returns whether the walk along an edge steps between x = `middle` and `middle` + 1, and at what height."""
    crosses = (x <= middle) != (end_x <= middle)
    is_flat = tl.abs(end_x - x) >= tl.abs(end_y - y)
    # The walk goes up the longer axis, and the other follows by the slope.
    is_reversed = tl.where(is_flat, x > end_x, y > end_y)
    start_x, start_y = tl.where(is_reversed, end_x, x), tl.where(is_reversed, end_y, y)
    run, rise = tl.where(is_flat, end_x - x, end_y - y), tl.where(is_flat, end_y - y, end_x - x)
    slope = rise / tl.where(run == 0, 1.0, run)

    steps = middle - start_x
    if_flat = tl.minimum(_round(start_y + slope * steps), _round(start_y + slope * (steps + 1)))

    # The last step before the crossing is within one of this estimate.
    steps = tl.floor((middle + 0.5 - start_x) / tl.where(slope == 0, 1.0, slope))
    is_before = (_round(start_x + slope * steps) <= middle) == (slope > 0)
    is_next_before = (_round(start_x + slope * (steps + 1)) <= middle) == (slope > 0)
    if_steep = start_y + steps + tl.where(is_next_before, 1, tl.where(is_before, 0, -1)).to(tl.float64)
    return crosses, tl.where(is_flat, if_flat, if_steep)
