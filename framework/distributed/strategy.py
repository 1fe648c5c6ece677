"""The `Strategy` class, through which the training loop runs a model without knowing how it is distributed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Forward = Callable[[nn.Module], dict[str, Tensor]]


def layers(model: nn.Module) -> list[nn.Module]:
    """Returns the model's DDP and torch.compile wrappers, outermost first, followed by the model itself."""
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return [model] if inner is None else [model, *layers(inner)]


class Strategy:
    """Runs a model in a single process, and is the base class of the DDP and FSDP strategies.

    Attributes:
        bare: the model without any wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        self.bare, self._given = layers(model)[-1], model

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[None]:
        """Surrounds the `forward` and `backward` of micro-batch `number`, from 0, of `count`."""
        return nullcontext()

    def forward(self, step: Forward) -> dict[str, Tensor]:
        """Calls `step` with the model, which it may call any number of times, and returns its losses."""
        return step(self._given)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def detach_loss(self, loss: Tensor) -> Tensor:
        """Returns the loss as a tensor that stays valid after the micro-batch."""
        return loss.detach()


def find_used_parameters(loss: Tensor) -> set[Tensor]:
    """Returns the leaf tensors to which `loss.backward()` will give a gradient."""
    waiting: list[Any] = [loss.grad_fn]
    seen: set[Any] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
