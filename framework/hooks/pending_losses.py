"""Losses that wait on the device until someone needs their values."""

import torch
from torch import Tensor

from framework.distributed import group
from framework.engine.runner import Runner


class PendingLosses:
    def __init__(self) -> None:
        self._steps: list[tuple[int, float, dict[str, Tensor]]] = []

    def add(self, runner: Runner) -> None:
        self._steps.append((runner.steps_done, runner.batch.weight / runner.world_size, runner.losses))

    def collect(self) -> dict[int, dict[str, float]]:
        """Each waiting step's losses over the global batch. Every process calls this; it waits for the device."""
        if not self._steps:
            return {}
        tensors = [loss.float().reshape(()) for _, _, losses in self._steps for loss in losses.values()]
        values = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
        shares = [(step, name, share * next(values)) for step, share, losses in self._steps for name in losses]
        self._steps.clear()
        collected: dict[int, dict[str, float]] = {}
        for of_one_rank in group.all_gather(shares):
            for step, name, share in of_one_rank:
                losses = collected.setdefault(step, {})
                losses[name] = losses.get(name, 0.0) + share
        return collected
