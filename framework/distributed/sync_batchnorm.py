"""Synchronised BatchNorm, which takes its statistics over all ranks' images.

nn.SyncBatchNorm runs only on GPUs, counts dummy batches, and replaces each layer, which drops whatever a subclass adds,
such as timm's activation. Here the layers stay, and only their call of `batch_norm` is redirected.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from framework.distributed import comm


def enable_sync_batchnorm(model: nn.Module) -> None:
    """Makes every BatchNorm layer of the model synchronised in training, in place."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not is_synchronised(layer):
            layer.__dict__.update(forward=functools.partial(_forward, layer), _is_synchronised=True)


def is_synchronised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) or "_is_synchronised" in layer.__dict__


def _forward(layer: nn.Module, values: Tensor) -> Tensor:
    return _forward_synchronised(layer, values) if layer.training else type(layer).forward(layer, values)


@torch.compiler.disable
def _forward_synchronised(layer: nn.Module, values: Tensor) -> Tensor:
    with _RedirectBatchNorm():
        return type(layer).forward(layer, values)


class _RedirectBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is functional.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    with torch.no_grad():
        own, count, mean, variance = _statistics(values)
        # Reading `count` synchronises the device, so only a rank with fewer than two values does it.
        if not training or (own < 2 and count < 2 and running_mean is not None):
            count = None
        elif running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    if count is None:
        return functional.batch_norm(values, running_mean, running_var, weight, bias, eps=eps)
    return _Normalise.apply(values, weight, bias, mean, variance, count, eps)


def _non_channel_axes(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _statistics(values: Tensor) -> tuple[int, Any, Tensor, Tensor]:
    """Returns the number of values a channel on this rank and on all, and the global mean and variance, each (C,)."""
    own = 0 if comm.is_dummy_batch() else values.numel() // values.shape[1]
    table = _at_least_fp32(values.new_zeros(comm.world_size(), 3, values.shape[1]))
    if own:
        mine = table[comm.rank()]
        mine[0], (mine[2], mine[1]) = (
            own,
            torch.var_mean(_at_least_fp32(values), _non_channel_axes(values), correction=0),
        )
    dist.all_reduce(table)
    counts, means, variances = table.unbind(1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    return own, counts[:, 0].sum(), mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, count: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(values, weight, mean, (variance + eps).rsqrt(), count)
        ctx.is_dummy = comm.is_dummy_batch()
        return functional.batch_norm(values, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, inverse, count = ctx.saved_tensors
        axes, shape = _non_channel_axes(values), (-1, *[1] * (values.ndim - 2))
        normalised, gradient = (values - mean.view(shape)) * inverse.view(shape), _at_least_fp32(gradient)
        grad_weight, grad_bias = (gradient * normalised).sum(axes), gradient.sum(axes)
        sums = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(sums)
        if not ctx.is_dummy:
            gradient = gradient - normalised * (sums[0] / count).view(shape) - (sums[1] / count).view(shape)
        grad_values = gradient * (inverse if weight is None else inverse * weight).view(shape)
        _, needs_weight, needs_bias, *rest = ctx.needs_input_grad
        return (
            grad_values,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *[None] * len(rest),
        )
