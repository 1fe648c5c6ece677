"""ResNet blocks that fold a frozen BatchNorm layer into the convolution before it, while they train.

That saves a pass over the activations in each direction, and the copy of them that BatchNorm keeps for its backward
pass. The weights keep their names and values, since the product is taken anew at each call.
"""

from typing import Any

from torch import Tensor, nn
from torchvision.models import resnet


def conv_then_norm(conv: Any, norm: Any, maps: Tensor) -> Tensor:
    """Returns `norm(conv(maps))`. Layers that have been replaced or hooked are always called as they are."""
    is_plain = type(conv) is nn.Conv2d and conv.bias is None and type(norm) is nn.BatchNorm2d
    if not (is_plain and conv.training and _is_frozen(norm)) or _has_hooks(conv) or _has_hooks(norm):
        return norm(conv(maps))
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias.addcmul(norm.running_mean, scale, value=-1)
    return conv._conv_forward(maps, conv.weight * scale.view(-1, 1, 1, 1), shift)


def _is_frozen(norm: nn.BatchNorm2d) -> bool:
    learns = not norm.affine or norm.weight.requires_grad or norm.bias.requires_grad
    return norm.track_running_stats and not (norm.training or learns)


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _add_shortcut(block: Any, residual: Tensor, maps: Tensor) -> Tensor:
    if type(block.downsample) is nn.Sequential and len(block.downsample) == 2:
        maps = conv_then_norm(block.downsample[0], block.downsample[1], maps)
    elif block.downsample is not None:
        maps = block.downsample(maps)
    return block.relu(residual.add_(maps))


class BasicBlock(resnet.BasicBlock):
    def forward(self, maps: Tensor) -> Tensor:
        residual = self.relu(conv_then_norm(self.conv1, self.bn1, maps))
        return _add_shortcut(self, conv_then_norm(self.conv2, self.bn2, residual), maps)


class Bottleneck(resnet.Bottleneck):
    def forward(self, maps: Tensor) -> Tensor:
        residual = self.relu(conv_then_norm(self.conv1, self.bn1, maps))
        residual = self.relu(conv_then_norm(self.conv2, self.bn2, residual))
        return _add_shortcut(self, conv_then_norm(self.conv3, self.bn3, residual), maps)


FOLDING_BLOCKS: dict[type, type] = {resnet.BasicBlock: BasicBlock, resnet.Bottleneck: Bottleneck}
