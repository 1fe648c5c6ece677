"""How the processes share a model: what the loop needs to know of it, and the way of one process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def layers(model: nn.Module) -> list[nn.Module]:
    """The model's wrappers, by DDP and torch.compile, from the outside in, and then the model itself."""
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return [model] if inner is None else [model, *layers(inner)]


class Strategy:
    """One process, which has nothing to share.

    Attributes:
        bare: the model without any wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        self.bare, self._given = layers(model)[-1], model

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[nn.Module]:
        """Gives what the step function calls, in one of a step's `count` passes. The block includes `backward`."""
        return nullcontext(self._given)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def detach_loss(self, loss: Tensor) -> Tensor:
        """Its value, for after the pass."""
        return loss.detach()


def find_used_parameters(loss: Tensor) -> set[Tensor]:
    """The tensors to which its backward pass will give a gradient."""
    waiting: list[Any] = [loss.grad_fn]
    seen: set[Any] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
