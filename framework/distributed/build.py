"""Builds the strategy (one process, DDP or FSDP) that a config asks for."""

import torch
from torch import nn

from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.distributed.environment import placement
from framework.distributed.strategy import Strategy, layers
from framework.errors import UserError


def uses_fsdp(cfg: Config) -> bool:
    return cfg.DISTRIBUTED.STRATEGY == "fsdp" and comm.world_size() > 1


def make_strategy(cfg: Config, model: nn.Module, device: torch.device) -> Strategy:
    """Compiles the model if MODEL.COMPILE says so, and returns the strategy that runs its micro-batches."""
    if comm.world_size() == 1 < placement().world_size:
        raise UserError(
            "A launcher started several processes, but each would train alone. Call "
            "torch.distributed.init_process_group() before building anything, or use framework.train(cfg)."
        )
    if (mode := cfg.MODEL.COMPILE) and not any(hasattr(layer, "_orig_mod") for layer in layers(model)):
        # Not in place: evaluation calls the unwrapped model, so its different shapes cause no compiling.
        model = torch.compile(model, mode=None if mode is True else mode)  # type: ignore[assignment]
    strategy = _choose_strategy(model, device, uses_fsdp(cfg), cfg.DISTRIBUTED.FIND_UNUSED_PARAMETERS)
    if not isinstance(mode, str):
        return strategy
    from framework.distributed.cuda_graphs import CudaGraphStrategy

    return CudaGraphStrategy(strategy)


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
