"""Winograd's 3×3 convolution, which needs a quarter to a half of the multiplications, for training on a CPU.

The method is Lavin and Gray's, "Fast Algorithms for Convolutional Neural Networks" (2016). A map is cut into tiles,
and tiles and kernels are taken to a basis in which convolving is one matrix product for each of a tile's places.
cuDNN has it among its kernels. PyTorch's CPU kernel multiplies everything out.
"""

import functools
import math
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional, grad

# For each side of a tile, where its polynomials are evaluated, besides at infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
# Below these, changing the basis costs what it saves. With AVX512, multiplying is cheaper and moving memory is not.
_MIN_TILES, _MIN_CHANNELS, _MIN_CHANNELS_AVX512 = 128, 64, 128
_SUPPORTED = (3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"  # kernel, stride, padding, dilation, groups, padding mode
_TILES_AT_ONCE = 320  # so that a chunk stays in the cache, and takes little memory


def use_winograd(model: nn.Module) -> None:
    """Makes the wide, channels-last 3×3 convolutions train by Winograd's method. They keep their class and weights."""
    least = _MIN_CHANNELS_AVX512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else _MIN_CHANNELS
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or min(layer.in_channels, layer.out_channels) < least:
            continue
        if layer.kernel_size == (3, 3) and _is_channels_last(layer.weight):
            layer.__dict__.setdefault("_conv_forward", types.MethodType(_conv_forward, layer))


def _conv_forward(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves by Winograd's method if it applies. That is checked at each call, as a hook may change the layer."""
    shape = weight.shape[2:], layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    is_training = layer.training or torch.is_grad_enabled()
    if is_training and _is_plain(maps, weight) and shape == _SUPPORTED and (side := _choose_tile_side(maps)):
        return _Convolution.apply(maps, weight, bias, side)
    return nn.Conv2d._conv_forward(layer, maps, weight, bias)


def _is_plain(maps: Tensor, weight: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
        and not torch.is_autocast_enabled("cpu")
        and all(each.is_cpu and each.dtype == torch.float32 and each.ndim == 4 for each in (maps, weight))
        and maps.shape[1] == weight.shape[1]
        and _is_channels_last(weight)
    )


def _is_channels_last(weight: Tensor) -> bool:
    return weight.is_contiguous(memory_format=torch.channels_last)


def _choose_tile_side(maps: Tensor) -> int | None:
    """Returns the cheapest tile side, or None. It never goes by timing, so a resumed run rounds in the same way."""
    count, _, height, width = maps.shape
    tiles = {side: count * math.ceil(height / side) * math.ceil(width / side) for side in _POINTS}
    products = {side: each * (side + 2) ** 2 for side, each in tiles.items() if each >= _MIN_TILES}
    worthwhile = [side for side, each in products.items() if each <= 9 * count * height * width / 2]
    return min(worthwhile, key=products.__getitem__, default=None)


@dataclass(frozen=True)
class _Basis:
    """Holds the transforms to Winograd's basis. Each has a row for each basis element, and a column for each pixel."""

    side: int
    bordered: Tensor  # of a tile with its border of one pixel
    kernel: Tensor
    tile: Tensor


@functools.cache
def _basis(side: int, flipped: bool) -> _Basis:
    """Returns the transforms for a tile side. `flipped` turns tiles by 180°, as the backward pass needs."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64, device="cpu")

    def values(terms: int) -> Tensor:
        return torch.cat(
            [torch.vander(points, terms, increasing=True), functional.pad(points.new_ones(1, 1), (terms - 1, 0))]
        )

    along_one_side = values(side + 2).inverse().T.contiguous(), values(3), values(side)
    bordered, kernel, tile = (torch.kron(each, each).float() for each in along_one_side)
    return _Basis(side, bordered.flip(1), kernel, tile.flip(1)) if flipped else _Basis(side, bordered, kernel, tile)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, side: int) -> Tensor:
        basis = _basis(side, False)
        kernels = _change_basis(basis.kernel, weight.permute(0, 2, 3, 1).flatten(1, 2))  # (places, out, in)
        result = _empty(maps, len(weight))
        for chunk in _chunks(maps, side):
            tiles = _change_basis(basis.bordered, _extract_tiles(maps, chunk, side, 1))
            _write_tiles(result, chunk, basis, torch.bmm(tiles, kernels.mT))
        ctx.save_for_backward(maps, weight, kernels)
        ctx.side = side
        return result if bias is None else result.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight, kernels), side = ctx.saved_tensors, ctx.side
        grad_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):  # as for a gradient of the gradient
            grad_maps = grad.conv2d_input(maps.shape, weight, gradient, padding=1)
            return grad_maps, grad.conv2d_weight(maps, weight.shape, gradient, padding=1), grad_bias, None
        basis = _basis(side, True)
        grad_maps = _empty(maps, maps.shape[1]) if ctx.needs_input_grad[0] else None
        grad_kernels = maps.new_empty(kernels.shape) if ctx.needs_input_grad[1] else None
        for number, chunk in enumerate(_chunks(maps, side)):
            tiles = _change_basis(basis.bordered, _extract_tiles(gradient, chunk, side, 1))
            if grad_maps is not None:
                _write_tiles(grad_maps, chunk, basis, torch.bmm(tiles, kernels))
            if grad_kernels is not None:
                grad_kernels.baddbmm_(
                    tiles.mT, _change_basis(basis.tile, _extract_tiles(maps, chunk, side, 0)), beta=min(number, 1)
                )
        if grad_kernels is None:
            return grad_maps, None, grad_bias, None
        grad_weight = (
            _change_basis(basis.kernel.T, grad_kernels.transpose(0, 1)).unflatten(0, (3, 3)).permute(2, 3, 0, 1)
        )
        return grad_maps, grad_weight, grad_bias, None


def _empty(maps: Tensor, channels: int) -> Tensor:
    shape = len(maps), channels, *maps.shape[2:]
    return torch.empty(shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last)


def _chunks(maps: Tensor, side: int) -> Iterator[tuple[slice, slice]]:
    """Yields the (images, rows) slices to work on at once: several whole images, or a band of a large one."""
    count, _, height, width = maps.shape
    rows_of_tiles, at_once = math.ceil(height / side), math.ceil(_TILES_AT_ONCE / math.ceil(width / side))
    images, rows = max(1, at_once // rows_of_tiles), side * at_once
    for first in range(0, count, images):
        for top in range(0, height, rows):
            yield slice(first, first + images), slice(top, min(top + rows, side * rows_of_tiles))


def _extract_tiles(maps: Tensor, chunk: tuple[slice, slice], side: int, border: int) -> Tensor:
    """Returns a chunk's tiles with their borders, (tiles, pixels, channels), padded with zeros beyond the map."""
    (images, rows), (_, channels, height, width) = chunk, maps.shape
    top, bottom, span = rows.start - border, rows.stop + border, side + 2 * border
    band = maps[images, :, max(top, 0) : bottom].permute(0, 2, 3, 1)
    padding = 0, 0, border, border + -width % side, max(-top, 0), max(bottom - height, 0)
    band = functional.pad(band, padding) if any(padding) else band
    return band.unfold(1, span, side).unfold(2, span, side).permute(0, 1, 2, 4, 5, 3).reshape(-1, span**2, channels)


def _change_basis(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Maps (tiles, old basis, channels) to (new basis, tiles, channels). `bmm` is faster here than one product."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles).transpose(0, 1)


def _write_tiles(maps: Tensor, chunk: tuple[slice, slice], basis: _Basis, products: Tensor) -> None:
    """Transforms `products` back to pixels, and writes them into a chunk of `maps`."""
    side, band = basis.side, maps[chunk[0], :, chunk[1]].permute(0, 2, 3, 1)
    count, height, width, channels = band.shape
    tiles = _change_basis(basis.tile.T, products.transpose(0, 1)).transpose(0, 1)
    pixels = tiles.view(count, -1, math.ceil(width / side), side, side, channels).transpose(2, 3)
    if height % side or width % side:
        band.copy_(pixels.flatten(3, 4).flatten(1, 2)[:, :height, :width])
    else:
        band.view(pixels.shape).copy_(pixels)
