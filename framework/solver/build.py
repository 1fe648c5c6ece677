"""Builds the optimizer, the learning-rate scheduler, gradient clipping and the precision from a config."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.config.derived import base_lr, run_length
from framework.config.node import Config
from framework.config.opt_level import precision_name
from framework.config.plugins import import_plugins
from framework.distributed import comm
from framework.errors import UserError
from framework.registry import LR_SCHEDULERS, OPTIMIZERS
from framework.registry.component import Component
from framework.solver.clipping import Clipping
from framework.solver.combined import CombinedOptimizer
from framework.solver.lr_scheduler import Scheduler
from framework.solver.param_groups import Decay, Groups, Rule, parameter_groups, step_groups
from framework.solver.precision import Precision, choose_precision


def make_optimizer(cfg: Config, model: nn.Module) -> Optimizer:
    """Returns SOLVER.OPTIMIZER over the model's parameters, grouped as the keys of SOLVER say."""
    import_plugins(cfg.PLUGINS)
    solver, lr = cfg.SOLVER, base_lr(cfg, comm.world_size())
    rules = group_rules(solver.PARAM_GROUPS)
    groups = parameter_groups(model, lr, solver.BACKBONE_MULTIPLIER, _decay(solver), rules, solver.LAYER_DECAY)
    optimizer = _build_optimizers(cfg, groups, lr)
    if len(groups) == 1:
        optimizer.add_param_group = partial(_add_named_group, optimizer.add_param_group, model)  # type: ignore[method-assign]
    return optimizer


def make_step_optimizer(
    cfg: Config, weights: dict[str, nn.Parameter], modules: Sequence[nn.Module]
) -> tuple[Optimizer, list[float]]:
    """Returns an optimizer for a step function's own parameters, and each group's factor on the main learning rate."""
    solver, lr = cfg.SOLVER, base_lr(cfg, comm.world_size()) or 1.0
    groups = step_groups(weights, modules, lr, _decay(solver), group_rules(solver.PARAM_GROUPS))
    optimizer = _build_optimizers(cfg, groups, lr)
    return optimizer, [group["lr"] / lr for group in optimizer.param_groups]


def group_rules(entries: Sequence[Config]) -> list[Rule]:
    """Returns the entries of SOLVER.PARAM_GROUPS as rules."""
    rules = []
    for number, entry in enumerate(entries, 1):
        if entry.OPTIMIZER.ARGS and not entry.OPTIMIZER.NAME:
            raise UserError(f"{entry.OPTIMIZER.where('ARGS')} needs a NAME beside it.")
        own = number if entry.OPTIMIZER.NAME else 0
        rules.append(Rule(entry.MATCH, entry.where("MATCH"), entry.LR_FACTOR, entry.WEIGHT_DECAY, own))
    return rules


def _decay(solver: Config) -> Decay:
    return Decay(solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM, solver.WEIGHT_DECAY_BIAS)


def _build_optimizers(cfg: Config, groups: dict[int, Groups], lr: float) -> Optimizer:
    choices = [cfg.SOLVER.OPTIMIZER, *(entry.OPTIMIZER for entry in cfg.SOLVER.PARAM_GROUPS)]
    parts = [_build_optimizer(cfg, choices[number], own, lr, len(groups) > 1) for number, own in groups.items()]
    return CombinedOptimizer(parts) if len(parts) > 1 else parts[0]


def _build_optimizer(cfg: Config, choice: Config, groups: Groups, lr: float, is_one_of_several: bool) -> Optimizer:
    component, default = Component(OPTIMIZERS, choice), cfg.SOLVER.WEIGHT_DECAY
    layers = [each for each in component.walk() if each.registry is OPTIMIZERS]
    for each in layers:
        if default is not None and "weight_decay" in each.args:
            raise UserError(f"{each.choice.ARGS.where('weight_decay')} and SOLVER.WEIGHT_DECAY are both set. Keep one.")
    has_decay = any(each.takes("weight_decay") or each.signature.takes_any for each in layers)
    if any(group.get("weight_decay") for group in groups) and not has_decay:
        raise UserError(f"SOLVER sets a weight decay, but {component} has no `weight_decay` parameter.")
    needs_closure = any(each.entry.options["closure"] for each in layers)
    if needs_closure and is_one_of_several:
        raise UserError(
            f"{choice.where('NAME')}: {component} has a closure, which replaces all gradients. "
            "SOLVER.PARAM_GROUPS cannot give some parameters another OPTIMIZER beside it."
        )
    try:
        optimizer = component.build(cfg, params=groups, lr=lr, weight_decay=default)
    except ValueError as error:  # how PyTorch's optimizers refuse a setting
        raise UserError(f"{choice.where('ARGS')}: {component} refuses them: {error}") from None
    if needs_closure:
        optimizer.needs_closure = True
    return optimizer


def _add_named_group(add: Callable[[dict[str, Any]], None], model: nn.Module, group: dict[str, Any]) -> None:
    """Adds a hook's group with `param_names`, since PyTorch refuses a mix of groups with and without them."""
    weights = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
    name_of: dict[Any, str] = {weight: name for name, weight in model.named_parameters()}
    group["params"] = weights
    group.setdefault("param_names", [name_of.get(weight, "") for weight in weights])
    add(group)


def make_lr_scheduler(cfg: Config, optimizer: Optimizer, iters_per_epoch: int | None = None) -> Any:
    """Returns the scheduler of SOLVER.LR_SCHEDULER, whose `step()` is called once a training step.

    A Runner tells it the run's length. With any other loop, give `iters_per_epoch` here.
    """
    import_plugins(cfg.PLUGINS)
    solver = cfg.SOLVER
    schedule = Component(LR_SCHEDULERS, solver.LR_SCHEDULER)
    length = run_length(cfg, iters_per_epoch or 0)
    built = schedule.build(optimizer=optimizer, max_iters=length or None)
    if isinstance(built, ReduceLROnPlateau):
        raise UserError(f"{schedule} needs a result, not a step. Step it from a hook's after_eval instead.")
    if schedule.takes("optimizer"):
        if solver.WARMUP_ITERS:
            raise UserError(f"{solver.where('WARMUP_ITERS')} cannot apply to {schedule}, which sets the rates itself.")
        return built
    scheduler = Scheduler(optimizer, built, solver.WARMUP_ITERS, solver.WARMUP_FACTOR)
    if length:
        scheduler.seek(0, length)
    return scheduler


def make_clipping(cfg: Config) -> Clipping | None:
    clip = cfg.SOLVER.CLIP_GRADIENTS
    return Clipping(clip.CLIP_TYPE, clip.CLIP_VALUE, clip.NORM_TYPE) if clip.ENABLED else None


def make_precision(cfg: Config, device: torch.device) -> Precision:
    scale = cfg.SOLVER.LOSS_SCALE
    return choose_precision(precision_name(cfg), device, None if scale == "dynamic" else scale)
