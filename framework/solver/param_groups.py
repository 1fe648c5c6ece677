"""Sorts a model's parameters into groups by learning rate and weight decay."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.errors import UserError

# Matched by name, to include other libraries' layers as well: BatchNorm2d, LayerNorm, timm's BatchNormAct2d.
_NORM_CLASS = re.compile(r"Norm(Act)?(\dd)?$")


@dataclass(frozen=True)
class Decay:
    """Holds the weight decays. A `norm` or `bias` of None means `default`, and a `default` of None the optimizer's."""

    default: float | None
    norm: float | None
    bias: float | None


def parameter_groups(model: nn.Module, lr: float, backbone_multiplier: float, decay: Decay) -> list[dict[str, Any]]:
    """Returns the optimizer's parameter groups, those at the base learning rate first.

    Frozen parameters are included, so that a hook can unfreeze them.
    """
    in_backbone = _weights_of(module for name, module in model.named_modules() if name.split(".")[-1] == "backbone")
    in_norm = _weights_of(module for module in model.modules() if _is_norm(module))
    if backbone_multiplier != 1 and not in_backbone:
        raise UserError("SOLVER.BACKBONE_MULTIPLIER is set, but the model has no submodule called `backbone`.")

    members: dict[tuple[float, float | None], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        rules = (
            decay.norm if weight in in_norm else None,
            decay.bias if name.endswith("bias") else None,
            decay.default,
        )
        weight_decay = next((rule for rule in rules if rule is not None), None)
        members.setdefault((backbone_multiplier if weight in in_backbone else 1.0, weight_decay), []).append(weight)
    if not members:
        raise UserError("The model has no parameters to train.")
    return [
        {"params": weights, "lr": lr * factor} | ({} if weight_decay is None else {"weight_decay": weight_decay})
        for (factor, weight_decay), weights in sorted(members.items(), key=lambda item: item[0][0] != 1)
    ]


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__) and not any(
        isinstance(child, nn.Conv2d | nn.Linear) for child in module.modules()
    )


def _weights_of(modules: Any) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters()}
