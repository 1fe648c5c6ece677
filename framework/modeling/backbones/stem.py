"""Adapts a network's first convolution, its stem, to images with another number of bands."""

import functools

import torch
from torch import Tensor, nn


def adapt_stem(network: nn.Module, bands: int) -> list[nn.Parameter]:
    """Makes a stem for grey or colour images take `bands` channels, in place, and returns the weights that changed.

    The stem is the convolutions that the network's `stem_names` lists, or else its first one. Each gets the method
    `adapt_weight`, which does the same to the tensor of a weight file.
    """
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d)}
    names = [name for name in getattr(network, "stem_names", ()) if name in layers] or list(layers)[:1]
    changed = []
    for name in names:
        layer = layers[name]
        if layer.in_channels not in {1, 3} - {bands} or layer.groups != 1:
            continue
        for depth in range(name.count(".") + 1):  # transformers' embeddings check their input
            owner = network.get_submodule(".".join(name.split(".")[:depth]))
            if vars(owner).get("num_channels") == layer.in_channels:
                vars(owner)["num_channels"] = bands
        adapt = functools.partial(spread_filters, bands=bands, is_reversed=getattr(network, "takes_bgr", False))
        layer.weight, layer.in_channels = nn.Parameter(adapt(layer.weight.detach())), bands
        vars(layer)["adapt_weight"] = adapt
        changed.append(layer.weight)
    return changed


def spread_filters(weight: Tensor, bands: int, is_reversed: bool = False) -> Tensor:
    """Returns (O, bands, H, W) from a grey or colour (O, C, H, W). Any other weight is returned as it is.

    The bands take the colours' filters in turn, and those that share a filter divide it. So the layer's output stays
    the same where the bands only repeat the colours. With `is_reversed`, the layer gets its channels last to first.
    """
    if weight.ndim != 4 or (colours := weight.shape[1]) not in (1, 3):
        return weight
    turns = torch.arange(max(colours, bands))
    shares = weight.new_zeros(colours, bands)
    shares[turns % colours, turns % bands] = 1
    shares /= shares.sum(1, keepdim=True)
    return torch.einsum("ochw,cb->obhw", weight, shares.flip(0, 1) if is_reversed else shares).contiguous()
