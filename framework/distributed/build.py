"""Builds the strategy (one process, DDP or FSDP) that a config asks for."""

from typing import Any

import torch
from torch import nn

from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.distributed.environment import placement
from framework.distributed.strategy import Strategy, layers
from framework.errors import UserError

_MOST_GRAPHS = 64  # with static shapes. Beyond PyTorch's own limit of 8, further shapes would run uncompiled


def uses_fsdp(cfg: Config) -> bool:
    return cfg.DISTRIBUTED.STRATEGY == "fsdp" and comm.world_size() > 1


def make_strategy(cfg: Config, model: nn.Module, device: torch.device, has_static_shapes: bool = False) -> Strategy:
    """Compiles the model if MODEL.COMPILE says so, and returns the strategy that runs its micro-batches.

    With `has_static_shapes`, each shape of input gets a graph of its own, and none is made for shapes in general.
    """
    if comm.world_size() == 1 < placement().world_size:
        raise UserError(
            "A launcher started several processes, but each would train alone. Call "
            "torch.distributed.init_process_group() before building anything, or use framework.train(cfg)."
        )
    if (mode := cfg.MODEL.COMPILE) and not any(hasattr(layer, "_orig_mod") for layer in layers(model)):
        model = _compile(model, None if mode is True else mode, has_static_shapes)
    strategy = _choose_strategy(model, device, uses_fsdp(cfg), cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS)
    if not isinstance(mode, str):
        return strategy
    from framework.distributed.cuda_graphs import CudaGraphStrategy

    return CudaGraphStrategy(strategy)


def _compile(model: nn.Module, mode: str | None, has_static_shapes: bool) -> Any:
    if has_static_shapes:
        from torch._dynamo import config

        config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    # Not in place: evaluation calls the unwrapped model, so its different shapes cause no compiling.
    return torch.compile(model, mode=mode, dynamic=False if has_static_shapes else None)


def _choose_strategy(model: nn.Module, device: torch.device, wants_fsdp: bool, find_unused: bool) -> Strategy:
    if is_sharded(model):
        from framework.distributed.fsdp import FSDPStrategy

        return FSDPStrategy(model)
    if wants_fsdp:
        raise UserError(
            "DISTRIBUTED.STRATEGY is fsdp, but the model is not sharded. Make it with build_model, or apply "
            "torch.distributed.fsdp.fully_shard to it before making its optimizer."
        )
    if comm.world_size() == 1:
        return Strategy(model)
    from framework.distributed.ddp import DDPStrategy

    return DDPStrategy(model, device, find_unused)
