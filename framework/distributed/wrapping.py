"""The model as the processes share it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from framework.distributed import group
from framework.distributed.environment import placement
from framework.errors import UserError, some_of


def _layers(model: nn.Module) -> list[nn.Module]:
    """The model's wrappers, by DDP and torch.compile, from the outside in, and then the model itself."""
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return [model] if inner is None else [model, *_layers(inner)]


class SharedModel:
    """Keeps the processes' copies of a model equal, and refuses the steps that would silently part them.

    Attributes:
        bare: the model without any wrapper.
    """

    def __init__(self, model: nn.Module, device: torch.device, find_unused_parameters: bool) -> None:
        if group.world_size() == 1 < placement().world_size:
            raise UserError(
                "A launcher started several processes, but each would train alone. Call "
                "torch.distributed.init_process_group() before building anything, or use framework.train(cfg)."
            )
        *wrappers, self.bare = _layers(model)
        self._given, self._device, self._find_unused = model, device, find_unused_parameters
        self._ddp = next((layer for layer in wrappers if isinstance(layer, DistributedDataParallel)), None)
        self._is_ours = self._ddp is None
        self._trained = self._trainable()

    @contextmanager
    def for_step(self) -> Iterator[nn.Module]:
        """Yields what the step function calls. The block includes the backward pass."""
        if group.world_size() == 1:
            yield self._given
            return
        ddp, calls = self._current_wrapper(), []
        with ddp.register_forward_pre_hook(lambda *_: calls.append(True)):
            yield ddp if self._is_ours else self._given
        if self._is_ours and not calls:
            raise UserError(
                "The step function did not call `model` itself, so the processes did not share their gradients. "
                "Move the work on its submodules into the model's forward."
            )
        if ddp.find_unused_parameters:
            return
        # DDP itself notices only at the next forward pass, with the ranks' weights already apart.
        unused = [name for name, weight in self._trained.items() if weight.grad is None]
        if unused:
            raise UserError(
                f"These parameters got no gradient on rank {group.rank()}: {some_of(unused)}. To train such a model "
                "on several processes, set DISTRIBUTED.FIND_UNUSED_PARAMETERS true."
            )

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.bare.named_parameters() if weight.requires_grad}

    def _current_wrapper(self) -> DistributedDataParallel:
        """DDP shares only what was trainable when it was made, so it is made anew after a hook freezes or thaws."""
        trainable = self._trainable()
        if self._ddp is not None and trainable.keys() == self._trained.keys():
            return self._ddp
        if not self._is_ours:
            raise UserError("Parameters were frozen or thawed inside your own DDP wrapper. Give the Runner the model.")
        if any(map(is_lazy, trainable.values())):
            raise UserError("Lazy layers cannot be shared by processes. Call the model once in its constructor.")
        self._ddp, self._trained = None, trainable
        gc.collect()  # the old wrapper's gradient hooks last as long as it does
        self._ddp = DistributedDataParallel(
            self._given,
            device_ids=[self._device] if self._device.type == "cuda" else None,
            find_unused_parameters=self._find_unused,
            gradient_as_bucket_view=True,
        )
        if group.world_size() > 2 and not self._find_unused:
            _settle_buckets(self._ddp)
        return self._ddp


class _SumOfWeights(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum().float() for weight in self.parameters() if weight.requires_grad]).sum()


def _settle_buckets(ddp: DistributedDataParallel) -> None:
    """Gives DDP a first backward pass that is no step, and does not run the model.

    DDP regroups the gradients after its first pass. That changes the order in which three or more ranks' values are
    added, so the step after a resume would round otherwise than in an undisturbed run.
    """
    model = ddp.module
    ddp.module = _SumOfWeights(model)
    ddp().backward()
    ddp.module = model
    model.zero_grad()


def share_buffers(model: nn.Module) -> None:
    """Gives every rank the buffers of rank 0, such as BatchNorm's statistics. Those are the ones that are saved."""
    if group.world_size() > 1:
        for buffer in model.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, src=0)
            buffer.copy_(shared)
