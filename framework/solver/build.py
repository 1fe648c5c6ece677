"""Builds the optimizer, the learning-rate scheduler, gradient clipping and the precision from a config."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.config.derived import base_lr, run_length
from framework.config.node import Config
from framework.config.opt_level import precision_name
from framework.distributed import comm
from framework.errors import UserError
from framework.registry import LR_SCHEDULERS, OPTIMIZERS
from framework.registry.component import Component
from framework.registry.plugins import import_plugins
from framework.solver.clipping import Clipping
from framework.solver.lr_scheduler import Scheduler
from framework.solver.param_groups import Decay, parameter_groups
from framework.solver.precision import Precision, choose_precision


def make_optimizer(cfg: Config, model: nn.Module) -> Optimizer:
    """Returns SOLVER.OPTIMIZER over the model's parameters, grouped by learning rate and weight decay."""
    import_plugins(cfg.PLUGINS)
    solver = cfg.SOLVER
    optimizer = Component(OPTIMIZERS, solver.OPTIMIZER)
    decay = Decay(solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM, solver.WEIGHT_DECAY_BIAS)
    if decay.default is not None and "weight_decay" in optimizer.args:
        raise UserError(
            f"{solver.OPTIMIZER.ARGS.where('weight_decay')} and SOLVER.WEIGHT_DECAY are both set. Keep one."
        )
    has_decay = optimizer.takes("weight_decay") or optimizer.signature.takes_any
    if (decay.default or decay.norm or decay.bias) and not has_decay:
        raise UserError(f"SOLVER sets a weight decay, but {optimizer} has no `weight_decay` parameter.")

    lr = base_lr(cfg, comm.world_size())
    groups = parameter_groups(model, lr, solver.BACKBONE_MULTIPLIER, decay)
    try:
        return optimizer.build(params=groups, lr=lr, weight_decay=decay.default)
    except ValueError as error:  # how PyTorch's optimizers refuse a setting
        raise UserError(f"{solver.OPTIMIZER.where('ARGS')}: {optimizer} refuses them: {error}") from None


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
