"""Freezes a backbone's first stages, and its BatchNorm layers."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def freeze(backbone: nn.Module, stages: int, batch_norm: bool) -> None:
    """Freezes the first `stages` stages, of which the stem is the first, and with `batch_norm` every BatchNorm layer.

    A frozen BatchNorm learns nothing, and uses its running statistics in training too.
    """
    frozen = {weight for stage in _stages(backbone)[:stages] for weight in stage} if stages else set()
    for layer in backbone.modules():
        if isinstance(layer, _BatchNorm) and (batch_norm or layer.weight in frozen):
            frozen.update(layer.parameters(recurse=False))
            # The layer itself stays. Where it is not folded, its one kernel is faster than a product and a sum.
            layer.__dict__["train"] = functools.partial(_stay_in_evaluation, layer)
            layer.train()
    for weight in frozen:
        weight.requires_grad_(False)


def _stages(backbone: Any) -> list[list[nn.Parameter]]:
    if hasattr(backbone, "stage_parameters"):
        return backbone.stage_parameters()
    stages = [list(child.parameters()) for child in backbone.children()]
    return [stage for stage in (list(backbone.parameters(recurse=False)), *stages) if stage]


def _stay_in_evaluation(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)
