"""The `ddp` strategy: DistributedDataParallel, in which every rank holds a full copy of the model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from framework.distributed import comm
from framework.distributed.strategy import Forward, Strategy, find_used_parameters, layers
from framework.errors import UserError, some_of


class DDPStrategy(Strategy):
    """Wraps the model in DDP, and refuses any step that would silently let the ranks' weights diverge."""

    def __init__(self, model: nn.Module, device: torch.device, find_unused_parameters: bool) -> None:
        super().__init__(model)
        self._device, self._find_unused = device, find_unused_parameters
        self._ddp = next((layer for layer in layers(model) if isinstance(layer, DistributedDataParallel)), None)
        self._owns_wrapper = self._ddp is None
        self._trained = self._trainable()
        self._ends_accumulation = False
        self._used: set[Tensor] | None = None

    @contextmanager
    def micro_batch(self, number: int, count: int) -> Iterator[None]:
        """Has gradients all-reduced only in a step's last micro-batch."""
        ddp, is_last = self._current_wrapper(), number == count - 1
        self._ends_accumulation = is_last and count > 1 and not ddp.find_unused_parameters
        with nullcontext() if is_last else ddp.no_sync():
            yield
        if ddp.find_unused_parameters or not is_last:
            return
        # DDP itself notices only at the next forward pass, when the ranks' weights have already diverged.
        if unused := [name for name, weight in self._trained.items() if not self._was_used(weight)]:
            raise UserError(
                f"These parameters got no gradient on rank {comm.rank()}: {some_of(unused)}. To train such a model "
                "on several processes, set DISTRIBUTED.FIND_UNUSED_PARAMETERS true."
            )

    def forward(self, step: Forward) -> dict[str, Tensor]:
        return self._ddp(step) if self._ddp is not None and self._owns_wrapper else step(self._given)

    def backward(self, loss: Tensor) -> None:
        # With gradient accumulation, having a gradient does not show that this micro-batch used the parameter.
        self._used = find_used_parameters(loss) if self._ends_accumulation else None
        loss.backward()

    def _was_used(self, weight: Tensor) -> bool:
        return weight.grad is not None if self._used is None else weight in self._used

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.bare.named_parameters() if weight.requires_grad}

    def _current_wrapper(self) -> DistributedDataParallel:
        """Returns the DDP wrapper, rebuilt after any freezing or unfreezing: DDP fixes its parameters when made."""
        trainable = self._trainable()
        if self._ddp is not None and trainable.keys() == self._trained.keys():
            return self._ddp
        if not self._owns_wrapper:
            raise UserError(
                "Parameters were frozen or unfrozen inside your own DDP wrapper. Give the Runner the model."
            )
        if any(map(is_lazy, trainable.values())):
            raise UserError("Lazy layers cannot be shared by processes. Call the model once in its constructor.")
        self._ddp, self._trained = None, trainable
        gc.collect()  # the old wrapper's gradient hooks last as long as it does
        self._ddp = DistributedDataParallel(
            _WholeStep(self._given),
            device_ids=[self._device] if self._device.type == "cuda" else None,
            find_unused_parameters=self._find_unused,
            gradient_as_bucket_view=True,
        )
        # Only now, so that the ranks start with the same values. Left in, they would be broadcast at every step.
        self._ddp.parameters_to_ignore.update(_frozen_statistics(self._ddp.module))
        self._ddp._assign_modules_buffers()  # else, if no buffer is left, DDP would broadcast an empty list and fail
        if comm.world_size() > 2 and not self._find_unused:
            _settle_buckets(self._ddp)
        return self._ddp


class _WholeStep(nn.Module):
    """Makes a whole step function one forward pass of DDP, which expects one for each backward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Forward) -> dict[str, Tensor]:
        return step(self.model)


def _frozen_statistics(model: nn.Module) -> Iterator[str]:
    """Yields the names of the buffers of the BatchNorm layers that neither learn nor gather statistics."""
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and layer.affine and not (layer.training or layer.weight.requires_grad):
            yield from dict(layer.named_buffers(name))


def _settle_buckets(ddp: DistributedDataParallel) -> None:
    """Runs a dummy backward pass through DDP, without the model, so that its gradient buckets are final.

    DDP rebuilds its buckets after the first backward pass. That changes the order in which three or more ranks' values
    are added, so the first step after a resume would round differently from an uninterrupted run's.
    """
    weights = [weight for weight in ddp.parameters() if weight.requires_grad]
    ddp(lambda model: torch.stack([weight.sum().float() for weight in weights]).sum()).backward()
    ddp.zero_grad()
