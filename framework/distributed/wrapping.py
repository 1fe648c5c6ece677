"""The model as the processes share it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from framework.distributed import group
from framework.errors import UserError, some_of


def wrap_model(model: nn.Module, device: torch.device, find_unused_parameters: bool) -> nn.Module:
    """The module whose backward pass averages gradients over the processes."""
    if group.world_size() == 1 or isinstance(model, DistributedDataParallel):
        return model
    return DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        find_unused_parameters=find_unused_parameters,
        gradient_as_bucket_view=True,
    )


def unwrap_model(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def check_gradients_were_shared(model: nn.Module) -> None:
    """After backward. DDP itself notices only at the next forward pass, with the ranks' weights already apart."""
    if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters:
        return
    unused = [name for name, weight in model.module.named_parameters() if weight.requires_grad and weight.grad is None]
    if unused:
        raise UserError(
            f"These parameters got no gradient on rank {group.rank()}: {some_of(unused)}. To train such a model "
            "on several processes, set DISTRIBUTED.FIND_UNUSED_PARAMETERS true."
        )


def share_buffers(model: nn.Module) -> None:
    """Gives every rank the buffers of rank 0, such as BatchNorm's statistics. Those are the ones that are saved."""
    if group.world_size() > 1:
        for buffer in model.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, src=0)
            buffer.copy_(shared)
