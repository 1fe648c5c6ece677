"""Prepares a model for this process: device, memory format, FSDP, synchronised BatchNorm and checkpointing."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from framework.config.node import Config
from framework.data.build import memory_format
from framework.distributed import comm
from framework.distributed.build import uses_fsdp
from framework.distributed.device import choose_device
from framework.modeling.blocks import find_blocks
from framework.modeling.cpu_kernels import use_cpu_kernels
from framework.modeling.cpu_kernels.narrow_maps import guard_narrow_maps
from framework.runtime.log import logger


def prepare_model(cfg: Config, model: nn.Module) -> nn.Module:
    """Moves or shards a model that was built on the CPU, in place, and returns it. Make its optimizer afterwards."""
    if cfg.MODEL.SYNC_BN and comm.world_size() > 1:
        from framework.distributed.sync_batchnorm import enable_sync_batchnorm

        enable_sync_batchnorm(model)
    if cfg.MODEL.ACTIVATION_CHECKPOINTING:
        from framework.modeling.activation_checkpoint import apply_activation_checkpointing

        apply_activation_checkpointing(find_blocks(model, cfg.MODEL.BLOCKS))
    device = choose_device(cfg)
    if uses_fsdp(cfg):
        _shard(model, find_blocks(model, cfg.MODEL.BLOCKS), device)
    else:
        _move(model, device, memory_format(cfg))
    if device.type == "cpu":
        guard_narrow_maps(model)
        use_cpu_kernels(model, cfg.MODEL.CPU_KERNELS)
    return model


def _shard(model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
    from framework.distributed.fsdp import shard

    shard(model, blocks, device)
    logger.info(f"The model is sharded over {comm.world_size()} processes, with {len(blocks)} blocks.")
    if not blocks:
        logger.warning("With no blocks, all weights are gathered at once. Name their classes in MODEL.BLOCKS.")


def _move(model: nn.Module, device: torch.device, layout: torch.memory_format) -> None:
    # Not model.to(memory_format=...), which fails on a lazy layer, and on a 3D convolution.
    for weight in model.parameters():
        if not is_lazy(weight) and weight.ndim == 4:
            weight.data = weight.data.to(memory_format=layout)
    model.to(device)
