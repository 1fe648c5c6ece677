"""The `fsdp` strategy (FSDP2): each rank holds a shard of every weight, gradient and optimizer state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from framework.distributed import comm
from framework.distributed.dtensor import is_dtensor
from framework.distributed.strategy import Strategy, find_used_parameters
from framework.errors import UserError


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Shards the model in place. A block is unsharded while it runs, and all other weights while the model runs."""
    for name, weight in model.named_parameters():
        if is_lazy(weight):
            raise UserError("Lazy layers cannot be shared by processes. Call the model once in its constructor.")
        if weight.ndim == 0:
            raise UserError(f"fsdp cannot shard {name}, which has no dimensions. Give it the shape (1,).")
        weight.data = weight.data.contiguous()  # FSDP refuses channels-last weights
    mesh = init_device_mesh(device.type, (comm.world_size(),))
    for unit in (*_blocks_without_tied_weights(model, blocks), model):
        if unit is not model:
            unit.register_forward_hook(_clone_views)
        # The root reshards too, or hooks would see unsharded weights after an evaluation and shards after a step.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    DTensor.data = property(Tensor.data.__get__, _set_data)  # type: ignore[attr-defined, assignment]


def _clone_views(block: nn.Module, inputs: object, outputs: Any) -> Any:
    """Copies a block's output if it is a view.

    Changing a view in place, as a ReLU may, drops the hook that gathers the block's weights for the backward pass.
    """
    if isinstance(outputs, Tensor):
        return outputs.clone() if outputs.requires_grad and outputs._is_view() else outputs
    return None


def _set_data(tensor: Tensor, values: Tensor) -> None:
    """Refuses `weight.data = ...` on a sharded weight, which PyTorch would silently ignore."""
    if isinstance(tensor, nn.Parameter):
        raise UserError(
            "Under fsdp, assigning to a weight's `.data` has no effect. Change it in place: `weight.copy_(values)`, "
            "under torch.no_grad(), where `values` is sharded as the weight is."
        )
    Tensor.data.__set__(tensor, values)  # type: ignore[attr-defined]


def _blocks_without_tied_weights(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Drops the blocks that share a weight with another part of the model. The root unit shards those."""
    users: dict[Tensor, set[nn.Module | None]] = {}
    chosen = set(blocks)
    block_at = {name: module for name, module in model.named_modules() if module in chosen}
    for name, weight in model.named_parameters(remove_duplicate=False):
        prefixes = (name[:end] for end, letter in enumerate(name) if letter == ".")
        users.setdefault(weight, set()).add(next(filter(None, map(block_at.get, prefixes)), None))
    return [block for block in blocks if all(len(users[weight]) == 1 for weight in block.parameters())]


class FSDPStrategy(Strategy):
    """Runs a sharded model. Gradients are reduced after every micro-batch, so they are never held unsharded."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._slots = [
            (module, name) for module in self.bare.modules() for name, _ in module.named_parameters(recurse=False)
        ]
        self._unsharded: dict[tuple[nn.Module, str], Tensor] = {}
        for unit in self.bare.modules():
            if isinstance(unit, FSDPModule):
                unit.register_forward_pre_hook(self._record_unsharded)

    @contextmanager
    def micro_batch(self, number: int, count: int) -> Iterator[None]:
        if number == 0:
            comm.broadcast_buffers(self.bare)
        yield

    def backward(self, loss: Tensor) -> None:
        """Runs the backward pass, with a zero gradient for each weight that only other ranks used.

        FSDP reduces whichever gradients a rank has, so all ranks need to have the same ones.
        """
        reached = find_used_parameters(loss)
        weights = [self._unsharded.get(place) for place in self._slots]
        used_anywhere = comm.start_all_reduce_max(*(weight in reached for weight in weights))
        # Only a process that has left a trained weight unused has to wait for the others' answer.
        for place, weight in enumerate(weights):
            if weight is not None and weight.requires_grad and weight not in reached and used_anywhere()[place]:
                weight.grad = torch.zeros_like(weight)
        loss.backward()

    @torch.compiler.disable
    def _record_unsharded(self, unit: nn.Module, inputs: object) -> None:
        """Records the unsharded parameters that replace the shards while a unit runs. They are reused at every call."""
        if unit.__dict__.setdefault("_is_recorded", False):
            return
        unit.__dict__["_is_recorded"] = True
        for module in unit.modules():
            for name, weight in module.named_parameters(recurse=False):
                if not is_dtensor(weight):
                    self._unsharded[module, name] = weight
