"""RoIAlign as one `embedding_bag` call, for training on a CPU and for deterministic runs on a GPU.

On a CPU, torchvision's backward pass works out every sample's weights again for each channel, on one core. On a GPU it
adds in no fixed order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import MultiScaleRoIAlign


def use_roi_align(model: nn.Module) -> None:
    """Makes the R-CNNs' heads pool by `roi_align_by_embedding_bag` while they train on a CPU."""
    for module in model.modules():
        if "uses_cpu_roi_align" in vars(module):
            vars(module)["uses_cpu_roi_align"] = True


def roi_align_by_embedding_bag(pool: MultiScaleRoIAlign, maps: Sequence[Tensor], regions: list[Tensor]) -> Tensor:
    """Returns what `pool` would: (R, C, S, S). Its `scales` and `map_levels` have to be set.

    `maps` has an (N, C, H, W) tensor for each level, and `regions` an (R_i, 4) tensor of xyxy boxes for each image.
    """
    side, samples, channels = pool.output_size[0], pool.sampling_ratio, maps[0].shape[1]
    table = torch.cat([each.permute(0, 2, 3, 1).reshape(-1, channels) for each in maps])
    table = table.to(torch.promote_types(table.dtype, torch.float32))
    shapes = torch.tensor([each.shape[-2:] for each in maps], device=table.device)
    areas = shapes.prod(1)

    levels = pool.map_levels(regions).clamp(0, len(maps) - 1)
    images = torch.repeat_interleave(torch.tensor([len(each) for each in regions])).to(table.device)
    firsts = (len(regions) * (areas.cumsum(0) - areas))[levels] + images * areas[levels]
    boxes = torch.cat(regions).detach().to(table.dtype) * table.new_tensor(pool.scales)[levels, None]
    heights, widths = shapes[levels, :, None].unbind(1)
    rows, row_weights = _neighbours(boxes[:, 1:2], boxes[:, 3:4], heights, side, samples)
    columns, column_weights = _neighbours(boxes[:, 0:1], boxes[:, 2:3], widths, side, samples)

    starts = firsts[:, None, None] + rows * widths[:, None]
    places = starts[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    bags = (len(boxes) * side**2, (2 * samples) ** 2)
    pooled = functional.embedding_bag(places.view(bags), table, mode="sum", per_sample_weights=weights.view(bags))
    return pooled.view(len(boxes), side, side, channels).permute(0, 3, 1, 2).contiguous().to(maps[0].dtype)


def _neighbours(low: Tensor, high: Tensor, length: Tensor, side: int, samples: int) -> tuple[Tensor, Tensor]:
    """Returns the two positions around each sample on one axis, and their weights, both (R, side, 2 * samples)."""
    count = side * samples
    points = low + (high - low).clamp(min=1) / count * (torch.arange(count, device=low.device) + 0.5)
    counts = (points >= -1) & (points <= length)
    # A non-finite region gets non-finite weights, but its positions still have to lie on the map.
    points = points.clamp(min=0).minimum(length - 1)
    before = points.nan_to_num().long()
    beyond = points - before
    places = torch.stack([before, (before + 1).minimum(length - 1)], -1)
    weights = torch.stack([1 - beyond, beyond], -1) * (counts[..., None] / samples)
    return places.view(len(low), side, 2 * samples), weights.view(len(low), side, 2 * samples)
