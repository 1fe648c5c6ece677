"""RoIAlign from all levels of a pyramid at once: by a Triton kernel, by `embedding_bag`, or by torchvision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from .embedding_bag import roi_align_backward_by_embedding_bag, roi_align_by_embedding_bag
from .operators import define_operator, uses_kernel

Shape = Sequence[int]  # a map's N, C, H and W


def roi_align(
    maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
    by_embedding_bag: bool = False,
) -> Tensor:
    """Returns (R, C, S, S): what torchvision's `roi_align` gives for each of (R, 4) `boxes`, from its own level.

    `images` and `levels` are (R,). `by_embedding_bag` chooses that over torchvision's, where there is no kernel.
    """
    arguments = list(maps), list(strides), boxes, images, levels, side, samples, aligned
    if maps[0].dtype != torch.float64 and uses_kernel("roi_align", boxes.device):
        return kernel_operator(*arguments, "kernel")
    if torch.compiler.is_compiling():
        return _waiting_operator(*arguments, "embedding_bag" if by_embedding_bag else "torchvision")
    return (roi_align_by_embedding_bag if by_embedding_bag else roi_align_by_torchvision)(*arguments)


def roi_align_by_torchvision(
    maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    """Works as `roi_align` does, with one call for each level."""
    rois, rows = _rois(boxes, images), _rows_by_level(levels, len(maps))
    pooled = [
        ops.roi_align(each, rois[own], side, 1 / stride, samples, aligned)
        for each, own, stride in zip(maps, rows, strides, strict=True)
    ]
    return torch.cat(pooled).index_select(0, torch.cat(rows).argsort())


def roi_align_backward_by_torchvision(
    gradient: Tensor,
    shapes: Sequence[Shape],
    strides: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    samples: int,
    aligned: bool,
) -> list[Tensor]:
    """Returns the gradients of maps with those `shapes`, for the (R, C, S, S) `gradient` of the pooled regions."""
    rois, side, backward = _rois(boxes, images), gradient.shape[-1], torch.ops.torchvision._roi_align_backward
    return [
        backward(gradient[own].to(rois.dtype), rois[own], 1 / stride, side, side, *shape, samples, aligned)
        for shape, own, stride in zip(shapes, _rows_by_level(levels, len(shapes)), strides, strict=True)
    ]


def _rois(boxes: Tensor, images: Tensor) -> Tensor:
    return torch.cat([images[:, None].to(boxes.dtype), boxes], 1)


def _rows_by_level(levels: Tensor, count: int) -> list[Tensor]:
    if torch.jit.is_tracing():
        return [torch.where(levels == level)[0] for level in range(count)]
    counts = (levels[:, None] == torch.arange(count, device=levels.device)).sum(0)
    return list(levels.argsort(stable=True).split(counts.tolist()))  # so that a GPU is waited for once


def _passes(method: str) -> tuple[Any, Any]:
    """Returns the forward and the backward function of a method."""
    if method == "kernel":
        from .kernels.roi_align import pool, pool_backward

        return pool, pool_backward
    if method == "embedding_bag":
        return roi_align_by_embedding_bag, roi_align_backward_by_embedding_bag
    return roi_align_by_torchvision, roi_align_backward_by_torchvision


def _forward(
    maps: list[Tensor],
    strides: list[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
    method: str,
) -> Tensor:
    # A compiled graph runs without autocast, which would cast the maps for torchvision.
    cast = [each.to(boxes.dtype) for each in maps] if method == "torchvision" else maps
    pooled = _passes(method)[0](cast, strides, boxes, images, levels, side, samples, aligned)
    return pooled.to(maps[0].dtype).contiguous()


def _backward(
    gradient: Tensor,
    sizes: list[int],
    strides: list[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    samples: int,
    aligned: bool,
    method: str,
) -> list[Tensor]:
    """Returns each map's gradient as (N, H, W, C). `sizes` are the maps' shapes, end to end."""
    gradients = _passes(method)[1](gradient, _shapes(sizes), strides, boxes, images, levels, samples, aligned)
    return [each.permute(0, 2, 3, 1).to(gradient.dtype).contiguous() for each in gradients]


def _shapes(sizes: list[int]) -> list[Shape]:
    return [sizes[start : start + 4] for start in range(0, len(sizes), 4)]


def _define(name: str, *, waits: bool) -> tuple[Any, Any]:
    """Returns `_forward` and `_backward` as operators, the second as the derivative of the first."""

    def fake_forward(maps: Any, strides: Any, boxes: Tensor, images: Any, levels: Any, side: int, *_: Any) -> Tensor:
        return maps[0].new_empty(boxes.shape[0], maps[0].shape[1], side, side)

    def fake_backward(gradient: Tensor, sizes: list[int], *_: Any) -> list[Tensor]:
        return [gradient.new_empty(count, height, width, channels) for count, channels, height, width in _shapes(sizes)]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        maps, ctx.strides, boxes, images, levels, _, *ctx.options = inputs
        ctx.sizes = [size for each in maps for size in each.shape]
        ctx.save_for_backward(boxes, images, levels)

    def differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        gradients = backward(gradient, ctx.sizes, ctx.strides, *ctx.saved_tensors, *ctx.options)
        return [each.permute(0, 3, 1, 2) for each in gradients], *[None] * 8

    forward = define_operator(name, _forward, fake_forward, waits=waits)
    backward = define_operator(f"{name}_backward", _backward, fake_backward, waits=waits)
    forward.register_autograd(differentiate, setup_context=remember)
    return forward, backward


kernel_operator, kernel_backward_operator = _define("roi_align", waits=False)
_waiting_operator, _ = _define("roi_align_waiting", waits=True)
