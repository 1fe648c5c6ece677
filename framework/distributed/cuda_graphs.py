"""Supports a model that torch.compile replays as CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from framework.distributed.strategy import Forward, Strategy


class CudaGraphStrategy(Strategy):
    """Wraps a strategy, and copies losses and gradients out of the memory that the next replay overwrites."""

    def __init__(self, inner: Strategy) -> None:
        self.bare, self._inner = inner.bare, inner

    @contextmanager
    def micro_batch(self, number: int, count: int) -> Iterator[None]:
        torch.compiler.cudagraph_mark_step_begin()
        fresh = [weight for weight in self.bare.parameters() if weight.grad is None] if number < count - 1 else []
        with self._inner.micro_batch(number, count):
            yield
        # A new gradient lives in the graph's memory, and later micro-batches have to accumulate into it.
        for weight in fresh:
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    def forward(self, step: Forward) -> dict[str, Tensor]:
        return self._inner.forward(step)

    def backward(self, loss: Tensor) -> None:
        self._inner.backward(loss)

    def detach_loss(self, loss: Tensor) -> Tensor:
        return loss.detach().clone()
