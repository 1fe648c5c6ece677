"""Works round a fault of PyTorch's bf16 convolution on a CPU.

With a stride, on a map that is one position wide, its weights' gradient holds whatever was in memory. The top of a
pyramid is that narrow for an image of up to 64 pixels.
"""

import types

import torch
from torch import Tensor, nn


def guard_narrow_maps(model: nn.Module) -> None:
    """Makes the model's strided convolutions train on such maps in fp32."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride[1] > 1 and layer.kernel_size[1] > 1:
            layer.__dict__["_conv_forward"] = types.MethodType(_conv_forward, layer)


def _conv_forward(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (torch.is_autocast_enabled("cpu") and torch.is_grad_enabled() and maps.shape[-1] == 1):
        return type(layer)._conv_forward(layer, maps, weight, bias)
    with torch.autocast("cpu", enabled=False):
        result = type(layer)._conv_forward(layer, maps.to(weight.dtype), weight, bias)
    return result.to(torch.get_autocast_dtype("cpu"))
