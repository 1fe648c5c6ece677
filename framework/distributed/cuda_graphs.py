"""A model that torch.compile replays as CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from framework.distributed.strategy import Strategy


class CudaGraphStrategy(Strategy):
    """`inner`, with what outlives a pass copied out of the graphs' memory, which the next replay overwrites."""

    def __init__(self, inner: Strategy) -> None:
        self.bare, self._inner = inner.bare, inner

    @contextmanager
    def micro_batch(self, number: int, count: int) -> Iterator[nn.Module]:
        torch.compiler.cudagraph_mark_step_begin()
        fresh = [weight for weight in self.bare.parameters() if weight.grad is None] if number < count - 1 else []
        with self._inner.micro_batch(number, count) as model:
            yield model
        # A first gradient is the graph's own output, and the later passes would add to it.
        for weight in fresh:
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    def backward(self, loss: Tensor) -> None:
        self._inner.backward(loss)

    def detach_loss(self, loss: Tensor) -> Tensor:
        return loss.detach().clone()
