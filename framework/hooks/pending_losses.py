"""Losses that wait on the device until someone needs their values."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from framework.distributed import comm
from framework.engine.runner import Runner


@dataclass
class StepLosses:
    """Over the global batch. A step is skipped where fp16 overflowed."""

    was_skipped: bool
    values: dict[str, float] = field(default_factory=dict)


class PendingLosses:
    def __init__(self) -> None:
        self._steps: list[tuple[int, float, dict[str, Tensor], Tensor | None]] = []

    def add(self, runner: Runner) -> None:
        share = runner.batch.weight / runner.world_size
        self._steps.append((runner.steps_done, share, runner.losses, runner.scaler.skipped))

    def collect(self) -> dict[int, StepLosses]:
        """The waiting steps. Every process calls this; it waits for the device."""
        if not self._steps:
            return {}
        flags = {step: skipped for step, _, _, skipped in self._steps if skipped is not None}
        tensors = [*flags.values(), *(loss for _, _, losses, _ in self._steps for loss in losses.values())]
        values = iter(_numbers(tensors))
        collected = {step: StepLosses(step in flags and next(values) > 0) for step, *_ in self._steps}
        shares = [(step, name, share * next(values)) for step, share, losses, _ in self._steps for name in losses]
        self._steps.clear()
        for of_one_rank in comm.all_gather_object(shares):
            for step, name, share in of_one_rank:
                losses = collected[step].values
                losses[name] = losses.get(name, 0.0) + share
        return collected


def _numbers(tensors: list[Tensor]) -> list[float]:
    """With one wait for the device."""
    if tensors[0].is_cpu:
        return [each.item() for each in tensors]
    return torch.stack([each.float().reshape(()).to(tensors[0].device) for each in tensors]).tolist()
