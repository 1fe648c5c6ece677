"""RoIAlign as a Triton kernel on channels-last maps. One program takes a block of bins, with their channels."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_CHANNELS, _MOST_BINS, _VALUES = 256, 128, 1024  # for one program


def pool(
    maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
    dtype: torch.dtype | None = None,
    is_packed: bool = False,
) -> Tensor:
    """Returns (R, C, S, S), as `roi_align` does. A region whose level or image does not exist gets zeros.

    With `is_packed`, the maps are uint8, and image i is bit i % 8 of the map's row i // 8.
    """
    pooled = boxes.new_zeros(len(boxes), side, side, maps[0].shape[1], dtype=dtype or maps[0].dtype)
    tables = [each.permute(0, 2, 3, 1).contiguous() for each in maps]
    _launch(tables, pooled, strides, boxes, images, levels, samples, aligned, is_backward=False, is_packed=is_packed)
    return pooled.permute(0, 3, 1, 2)


def pool_backward(
    gradient: Tensor,
    shapes: Sequence[Sequence[int]],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    samples: int,
    aligned: bool,
) -> list[Tensor]:
    """Returns the fp32 gradients of maps with those `shapes`. Regions are added in no fixed order."""
    tables = [
        gradient.new_zeros(count, height, width, channels, dtype=torch.float32)
        for count, channels, height, width in shapes
    ]
    pooled = gradient.permute(0, 2, 3, 1).contiguous()
    _launch(tables, pooled, strides, boxes, images, levels, samples, aligned, is_backward=True)
    return [each.permute(0, 3, 1, 2) for each in tables]


def _launch(
    tables: Sequence[Tensor],
    pooled: Tensor,
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    samples: int,
    aligned: bool,
    is_backward: bool,
    is_packed: bool = False,
) -> None:
    """Runs the kernel on each level's (N, H, W, C) table, for all regions. It skips those of other levels."""
    regions, side, _, channels = pooled.shape
    lanes = min(triton.next_power_of_2(channels), _MOST_CHANNELS)
    places = boxes.float().contiguous(), images.contiguous(), levels.contiguous()
    with torch.cuda.device_of(pooled):
        for level, (table, stride) in enumerate(zip(tables, strides, strict=True)):
            if not (regions and table.numel()):
                continue
            roi_align_kernel[lambda sizes: (triton.cdiv(regions * side**2, sizes["BLOCK"]), -(-channels // lanes))](
                *(table, pooled, *places, regions, level, *table.shape[:3], 1 / stride),
                CHANNELS=channels,
                SIDE=side,
                SAMPLES=samples,
                ALIGNED=aligned,
                BACKWARD=is_backward,
                PACKED=is_packed,
                LANES=lanes,
                BLOCK=min(_VALUES // lanes, _MOST_BINS),
            )


# Triton would compile it again for each of these that is 1 or a multiple of 16, and they change from step to step.
@triton.jit(do_not_specialize=["regions", "level", "count", "height", "width"])
def roi_align_kernel(  # type: ignore[no-untyped-def]
    table,
    pooled,
    boxes,
    images,
    levels,
    regions,
    level,
    count,
    height,
    width,
    scale,
    CHANNELS: tl.constexpr,
    SIDE: tl.constexpr,
    SAMPLES: tl.constexpr,
    ALIGNED: tl.constexpr,
    BACKWARD: tl.constexpr,
    PACKED: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    bins = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    region = bins // (SIDE * SIDE)
    is_own = tl.load(levels + region, region < regions, -1) == level
    image = tl.load(images + region, is_own, -1)
    is_own &= image >= 0
    if PACKED:
        bit = (image & 7).to(tl.int32)[:, None]
        image = image >> 3
    is_own &= image < count
    if tl.max(is_own.to(tl.int32), 0) > 0:
        top, bin_height, down = _span(boxes + region * 4 + 1, is_own, scale, SIDE, SAMPLES, ALIGNED)
        left, bin_width, across = _span(boxes + region * 4, is_own, scale, SIDE, SAMPLES, ALIGNED)
        top += (bins // SIDE % SIDE) * bin_height
        left += (bins % SIDE) * bin_width
        share = 1.0 / tl.maximum(down * across, 1).to(tl.float32)

        channel = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
        is_used = is_own[:, None] & (channel < CHANNELS)
        results = pooled + bins.to(tl.int64)[:, None] * CHANNELS + channel
        if BACKWARD:
            values = tl.load(results, is_used, 0.0).to(tl.float32) * share[:, None]
        else:
            values = tl.zeros([BLOCK, LANES], tl.float32)
        most_across = tl.max(across, 0)
        for i in range(tl.max(down, 0)):
            row, below, has_row = _sample(top, bin_height, i, down, height)
            for j in range(most_across):
                column, beyond, has_column = _sample(left, bin_width, j, across, width)
                is_read = is_used & (has_row & has_column)[:, None]
                for corner in tl.static_range(4):
                    y = tl.minimum(row + corner // 2, height - 1)
                    x = tl.minimum(column + corner % 2, width - 1)
                    weight = (below if corner // 2 else 1 - below) * (beyond if corner % 2 else 1 - beyond)
                    places = table + ((image * height + y) * width + x)[:, None] * CHANNELS + channel
                    if BACKWARD:
                        tl.atomic_add(places, values * weight[:, None], is_read, sem="relaxed")
                    elif PACKED:
                        is_set = (tl.load(places, is_read, 0).to(tl.int32) >> bit) & 1
                        values += is_set.to(tl.float32) * weight[:, None]
                    else:
                        values += tl.load(places, is_read, 0).to(tl.float32) * weight[:, None]
        if not BACKWARD:
            tl.store(results, (values * share[:, None]).to(pooled.dtype.element_ty), is_used)


@triton.jit
def _span(  # type: ignore[no-untyped-def]
    corner, is_own, scale, SIDE: tl.constexpr, SAMPLES: tl.constexpr, ALIGNED: tl.constexpr
):
    """Returns, on one axis of the map, where each region starts, the size of its bins, and the samples in a bin."""
    low, high = tl.load(corner, is_own, 0.0) * scale, tl.load(corner + 2, is_own, 0.0) * scale
    if ALIGNED:
        low -= 0.5
        extent = high - 0.5 - low
    else:
        extent = tl.maximum(high - low, 1.0)
    size = tl.div_rn(extent, tl.zeros_like(extent) + SIDE)
    samples = SAMPLES if SAMPLES > 0 else tl.ceil(size).to(tl.int32)
    return low, size, tl.where(is_own, samples, 0)


@triton.jit
def _sample(start, size, index, samples, length):  # type: ignore[no-untyped-def]
    """Returns, on one axis, the position before a bin's sample, how far beyond it that is, and whether it counts."""
    point = start + tl.div_rn((index + 0.5) * size, tl.maximum(samples, 1).to(tl.float32))
    counts = (samples > index) & (point >= -1) & (point <= length)
    point = tl.minimum(tl.where(counts & (point > 0), point, 0.0), length - 1.0)
    before = point.to(tl.int32)
    return before, point - before.to(tl.float32), counts
