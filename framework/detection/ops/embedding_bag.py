"""RoIAlign as one `embedding_bag` call, for training on a CPU and for deterministic runs on a GPU.

On a CPU, torchvision's backward pass works out every sample's weights again for each channel, on one core. On a GPU it
adds in no fixed order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def roi_align_by_embedding_bag(
    maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    """Returns what torchvision's `roi_align` would, (R, C, S, S), with each of (R, 4) `boxes` from its own level.

    A bin's value is a weighted sum of a few rows by a few columns of its map. Those are found for each axis alone.
    """
    channels = maps[0].shape[1]
    table = torch.cat([each.permute(0, 2, 3, 1).reshape(-1, channels) for each in maps])
    table = table.to(torch.promote_types(table.dtype, torch.float32))
    shapes, boxes = [each.shape for each in maps], boxes.detach().to(table.dtype)
    places, weights, sizes = _bags(shapes, strides, boxes, images, levels, side, samples, aligned)
    pooled = functional.embedding_bag(places, table, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights)
    return pooled.view(len(boxes), side, side, channels).permute(0, 3, 1, 2).contiguous().to(maps[0].dtype)


def roi_align_backward_by_embedding_bag(
    gradient: Tensor,
    shapes: Sequence[Sequence[int]],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    samples: int,
    aligned: bool,
) -> list[Tensor]:
    """Returns the gradients of maps with those `shapes`, for an operator, within which there is no autograd.

    It is the forward pass transposed: a position's gradient is a weighted sum of the bins that read it.
    """
    bins = gradient.permute(0, 2, 3, 1).flatten(0, 2).to(torch.promote_types(gradient.dtype, torch.float32))
    side, boxes = gradient.shape[-1], boxes.to(bins.dtype)
    places, weights, sizes = _bags(shapes, strides, boxes, images, levels, side, samples, aligned)
    places, order = places.sort(stable=True)
    readers, weights = torch.repeat_interleave(sizes)[order], weights[order]
    gradients, first = [], 0
    for count, channels, height, width in shapes:
        length = count * height * width
        ends = torch.searchsorted(places, torch.arange(first, first + length + 1, device=places.device))
        own, offsets = slice(int(ends[0]), int(ends[-1])), ends[:-1] - ends[0]
        first += length
        summed = functional.embedding_bag(readers[own], bins, offsets, mode="sum", per_sample_weights=weights[own])
        gradients.append(summed.view(count, height, width, channels).permute(0, 3, 1, 2))
    return gradients


def _bags(
    map_shapes: Sequence[Sequence[int]],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the positions that the bins read, with all maps end to end, their weights, and each bin's number."""
    shapes = torch.tensor([shape[-2:] for shape in map_shapes], device=boxes.device)
    areas = shapes.prod(1)
    firsts = (map_shapes[0][0] * (areas.cumsum(0) - areas))[levels] + images * areas[levels]
    heights, widths = shapes[levels].unbind(1)
    corners = boxes / boxes.new_tensor(strides)[levels, None] - (0.5 if aligned else 0)
    sides = corners[:, 2:] - corners[:, :2] if aligned else (corners[:, 2:] - corners[:, :2]).clamp(min=1)
    rows = _taps(corners[:, 1], sides[:, 1], heights, side, samples)
    columns = _taps(corners[:, 0], sides[:, 0], widths, side, samples)
    row_starts = firsts[rows.regions] + rows.places * widths[rows.regions]

    # Each bin's rows, and then each of those rows' columns.
    bins, row = _ranges(*(each[:, :, None].expand(-1, -1, side).flatten() for each in (rows.starts, rows.counts)))
    spans = (
        each[:, None].expand(-1, side, -1).flatten().index_select(0, bins) for each in (columns.starts, columns.counts)
    )
    owner, column = _ranges(*spans)
    row = row.index_select(0, owner)
    places = row_starts.index_select(0, row) + columns.places.index_select(0, column)
    weights = rows.weights.index_select(0, row) * columns.weights.index_select(0, column)
    return places, weights, (rows.counts[:, :, None] * columns.counts[:, None]).flatten()


class _Taps(NamedTuple):
    """Holds the positions that the bins read on one axis, end to end. `starts` and `counts` (R, S) locate a bin's."""

    regions: Tensor
    places: Tensor
    weights: Tensor
    starts: Tensor
    counts: Tensor


def _taps(low: Tensor, extent: Tensor, length: Tensor, side: int, samples: int) -> _Taps:
    """Returns the taps of regions from `low`, on maps of `length`. Samples that share a position are merged."""
    step, length = (extent / side)[:, None, None], length[:, None, None]
    count = torch.full_like(step, samples) if samples else step.ceil()
    sample, bins = (torch.arange(n, device=low.device) for n in (max(int(count.max()), 1) if len(low) else 1, side))
    points = low[:, None, None] + bins[:, None] * step + (sample + 0.5) * step / count.clamp(min=1)
    shares = ((sample < count) & (points >= -1) & (points <= length)) / count.clamp(min=1)
    points = points.clamp(min=0).minimum(length - 1)
    before = points.long()
    first, beyond = before[..., :1], points - before
    offsets = (before - first).where(sample < count, 0)
    dense = points.new_zeros(len(low), side, int(offsets.max()) + 2 if len(low) else 2)
    dense.scatter_add_(2, offsets, shares * (1 - beyond)).scatter_add_(2, offsets + 1, shares * beyond)
    regions, own_bins, places = dense.nonzero().unbind(1)
    counts = dense.count_nonzero(2)
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    return _Taps(regions, places + first[regions, own_bins, 0], dense[regions, own_bins, places], starts, counts)


def _ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ranges from each start, end to end, after the index of the range that each number is from."""
    owner = torch.repeat_interleave(counts)
    shifts = starts - (counts.cumsum(0) - counts)
    return owner, torch.arange(len(owner), device=owner.device) + shifts.index_select(0, owner)
