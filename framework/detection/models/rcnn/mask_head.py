"""The built-in mask head's layers, which in training work out only each region's own class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from framework import is_sharded

from ..detector import is_hooked, to_fp32


class MaskHead(nn.Sequential):
    """Runs `features` and then torchvision's mask `predictor`."""

    features: nn.Module
    predictor: Any

    @property
    def can_skip_classes(self) -> bool:
        """Tells whether `of_classes` gives what `forward` does: no layer of its end is replaced, hooked or sharded."""
        if type(self) is not MaskHead or [name for name, _ in self.named_children()] != ["features", "predictor"]:
            return False
        layers = list(self.predictor.modules())
        if [type(each) for each in layers] != [MaskRCNNPredictor, nn.ConvTranspose2d, nn.ReLU, nn.Conv2d]:
            return False
        is_built_in = _maps_blocks(layers[1], 2) and _maps_blocks(layers[3], 1)
        return is_built_in and not (is_hooked([self, *layers]) or is_sharded(self))

    def of_classes(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """Returns (R, S, S): each region's logits for its one of (R,) `classes`."""
        features = self.features(pooled)
        (count, _, side, _), (enlarge, _, last) = features.shape, self.predictor
        # A transposed 2×2 convolution of stride 2 is a linear layer with four outputs for each position.
        weight = enlarge.weight.permute(2, 3, 1, 0).flatten(0, 2)
        hidden = functional.linear(features.permute(0, 2, 3, 1).flatten(0, 2), weight, enlarge.bias.repeat(4)).relu_()
        # A product picks the rows, since the backward pass of indexing adds in no fixed order.
        is_own = (classes[:, None] == torch.arange(last.out_channels, device=classes.device)).to(weight.dtype)
        rows, biases = (is_own @ each for each in (last.weight.flatten(1), last.bias[:, None]))
        logits = torch.baddbmm(biases[:, None], hidden.view(count, 4 * side**2, last.in_channels), rows[..., None])
        return to_fp32(logits.view(count, side, side, 2, 2).transpose(2, 3).reshape(count, 2 * side, 2 * side))


def _maps_blocks(conv: Any, side: int) -> bool:
    """Tells whether a convolution is a linear layer, with a bias, between each position and a block of that side."""
    shape = conv.kernel_size, conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups
    return shape == ((side, side), (side, side), (0, 0), (0, 0), (1, 1), 1) and conv.bias is not None
