"""Sorts a model's parameters into groups by learning rate, weight decay and optimizer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.errors import UserError, suggest

# Matched by name, to include other libraries' layers as well: BatchNorm2d, LayerNorm, timm's BatchNormAct2d.
_NORM_CLASS = re.compile(r"Norm(Act)?(\dd)?$")
_LISTS = (nn.Sequential, nn.ModuleList)

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class Decay:
    """Holds the weight decays. A `norm` or `bias` of None means `default`, and a `default` of None the optimizer's."""

    default: float | None = None
    norm: float | None = None
    bias: float | None = None


@dataclass(frozen=True)
class Rule:
    """Holds an entry of SOLVER.PARAM_GROUPS. What is None is left to the general keys.

    Attributes:
        where: names its MATCH in messages.
        optimizer: a number for its own optimizer, or 0 for SOLVER.OPTIMIZER.
    """

    patterns: Sequence[str] = ()
    where: str = ""
    lr_factor: float | None = None
    weight_decay: float | None = None
    optimizer: int = 0


def parameter_groups(
    model: nn.Module,
    lr: float,
    backbone_multiplier: float,
    decay: Decay,
    rules: Sequence[Rule] = (),
    layer_decay: float = 1.0,
) -> dict[int, Groups]:
    """Returns each optimizer's parameter groups by its number, those at the base learning rate first.

    Frozen parameters are included, so that a hook can unfreeze them. A group's `lr_name` names its rate in the metrics.
    """
    backbones = [module for name, module in model.named_modules() if name.split(".")[-1] == "backbone"]
    in_backbone, in_norm = _weights_of(backbones), _weights_of(filter(_is_norm, model.modules()))
    if backbone_multiplier != 1 and not in_backbone:
        raise UserError("SOLVER.BACKBONE_MULTIPLIER is set, but the model has no submodule called `backbone`.")
    rule_of, depth_of = _match_rules(model, rules), _depths(model, backbones) if layer_decay != 1 else {}

    lr_factors = {}
    for weight in model.parameters():
        rule, depth = rule_of.get(weight, Rule()), depth_of.get(weight, 0)
        factor, labels = 1.0, ["lr"]
        if rule.lr_factor is not None:
            factor, labels = rule.lr_factor, ["lr", rule.patterns[0]]
        elif weight in in_backbone and backbone_multiplier != 1:
            factor, labels = backbone_multiplier, ["lr", "backbone"]
        if depth:
            factor, labels = factor * layer_decay**depth, [*labels, f"depth_{depth}"]
        lr_factors[weight] = factor, "/".join(labels)
    return _sort_into_groups(model.named_parameters(), lr, lr_factors, decay, rule_of, in_norm)


def step_groups(
    weights: Mapping[str, nn.Parameter], modules: Sequence[nn.Module], lr: float, decay: Decay, rules: Sequence[Rule]
) -> dict[int, Groups]:
    """Returns the groups of a step function's own parameters, as `parameter_groups` does a model's."""
    rule_of, lr_factors = {}, {}
    for name, weight in weights.items():
        rule = rule_of[weight] = next((r for r in rules if any(_matches(name, each) for each in r.patterns)), Rule())
        lr_factors[weight] = 1.0 if rule.lr_factor is None else rule.lr_factor, "lr/step"
    in_norm = _weights_of(layer for module in modules for layer in module.modules() if _is_norm(layer))
    return _sort_into_groups(weights.items(), lr, lr_factors, decay, rule_of, in_norm)


def _sort_into_groups(
    named: Iterable[tuple[str, nn.Parameter]],
    lr: float,
    lr_factors: Mapping[nn.Parameter, tuple[float, str]],
    decay: Decay,
    rule_of: Mapping[nn.Parameter, Rule],
    in_norm: set[nn.Parameter],
) -> dict[int, Groups]:
    """Returns each optimizer's groups. `lr_factors` has each weight's factor, and a name for its learning rate."""
    groups: dict[tuple[int, float, float | None], dict[str, Any]] = {}
    lr_names = {1.0: "lr"}
    for name, weight in named:
        rule, (factor, lr_name) = rule_of.get(weight, Rule()), lr_factors[weight]
        decays = (
            rule.weight_decay,
            decay.norm if weight in in_norm else None,
            decay.bias if name.endswith("bias") else None,
            decay.default,
        )
        weight_decay = next((each for each in decays if each is not None), None)
        settings = {"lr": lr * factor, "lr_name": lr_names.setdefault(factor, lr_name)}
        settings |= {} if weight_decay is None else {"weight_decay": weight_decay}
        group = groups.setdefault((rule.optimizer, factor, weight_decay), {"params": [], "param_names": [], **settings})
        group["params"].append(weight)
        group["param_names"].append(name)
    if not groups:
        raise UserError("The model has no parameters to train.")
    by_optimizer: dict[int, Groups] = {}
    for (number, *_), group in sorted(groups.items(), key=lambda item: (item[0][0], item[0][1] != 1)):
        by_optimizer.setdefault(number, []).append(group)
    return by_optimizer


def learning_rates(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the main learning rate as `lr`, and each other distinct one under a name of its own."""
    groups = optimizer.param_groups
    rates = {"lr": next((group for group in groups if group.get("lr_name") == "lr"), groups[0])["lr"]}
    for number, group in enumerate(groups):
        if (name := group.get("lr_name", "lr")) not in rates:
            rates[name] = group["lr"]
        elif isinstance(group["lr"], float) and group["lr"] not in rates.values():  # a hook or a script has set it
            rates[f"lr/group_{number}"] = group["lr"]
    return rates


def _match_rules(model: nn.Module, rules: Sequence[Rule]) -> dict[nn.Parameter, Rule]:
    """Returns the first rule that matches any of each parameter's names. A pattern that decides nothing is refused.

    One that starts with `step` may be for the step function's own parameters, which need not exist yet.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    rule_of: dict[nn.Parameter, Rule] = {}
    for rule in rules:
        taken = len(rule_of)
        for pattern in rule.patterns:
            matched = [each for name, each in named if _matches(name, pattern)]
            if not matched and not _is_for_step(pattern):
                known = [name for name, _ in (*model.named_modules(), *named) if name]
                raise UserError(
                    f"{rule.where}: no parameter is named {pattern!r}, or is in it. {suggest(pattern, known)}"
                )
            rule_of = dict.fromkeys(matched, rule) | rule_of
        if len(rule_of) == taken and not any(map(_is_for_step, rule.patterns)):
            cause = "matches only what earlier entries take. Move it up" if rule.patterns else "is empty. Give patterns"
            raise UserError(f"{rule.where} {cause}.")
    return rule_of


def require_step_patterns(rules: Sequence[Rule], names: Sequence[str]) -> None:
    """Refuses a pattern for the step function's parameters that matches none of the `names`."""
    for rule in rules:
        for pattern in filter(_is_for_step, rule.patterns):
            if not any(_matches(name, pattern) for name in names):
                known = [name for name in names if _is_for_step(name)] or names
                raise UserError(
                    f"{rule.where}: no parameter is named {pattern!r}, or is in it. {suggest(pattern, known)}"
                )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _is_for_step(pattern: str) -> bool:
    return pattern.partition(".")[0] == "step"


def _depths(model: nn.Module, backbones: list[nn.Module]) -> dict[nn.Parameter, int]:
    """Returns how many layers each parameter is below the top. With a backbone, all that is outside it is the top."""
    return {
        weight: depth
        for module in reversed(backbones or [model])
        for depth, layer in enumerate(reversed(_find_layers(module)), bool(backbones))
        for weight in layer
    }


def _find_layers(module: Any) -> list[list[nn.Parameter]]:
    """Returns each layer's parameters, input first: the stages that a module declares, or the items of its lists.

    A norm counts with the layer before it, and the module's own parameters, such as a class token, with the first.
    """
    if hasattr(module, "stage_parameters"):
        return module.stage_parameters()
    layers: list[list[nn.Parameter]] = []
    for child in module.children():
        has_lists = not isinstance(module, _LISTS) and any(isinstance(each, _LISTS) for each in child.modules())
        if layers and _is_norm(child):
            layers[-1] += child.parameters()
        elif weights := list(child.parameters()):
            layers += _find_layers(child) if has_lists or isinstance(child, nn.ModuleList) else [weights]
    first, *others = layers or [[]]
    return [[*module.parameters(recurse=False), *first], *others]


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__) and not any(
        isinstance(child, nn.Conv2d | nn.Linear) for child in module.modules()
    )


def _weights_of(modules: Any) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters()}
