"""The hook that keeps an exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed import comm
from framework.distributed.dtensor import local_shard
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.errors import UserError
from framework.registry import HOOKS

_WARMUP = 10


@HOOKS.register("moving_average")
class MovingAverage(Hook):
    """An exponential moving average of the weights, which is what is evaluated and written to the weight files.

    With `warmup`, the decay after t steps is at most (1 + t) / (10 + t), so that the first weights are soon forgotten.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"moving_average's decay is from 0 to under 1, such as 0.999, not {decay}.")
        self._decay, self._warmup = decay, warmup
        self._average: dict[str, Tensor] = {}
        self._fits_model = False

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        steps = runner.steps_done
        decay = min(self._decay, (1 + steps) / (_WARMUP + steps)) if self._warmup else self._decay
        torch._foreach_lerp_(*self._paired(runner.model), 1 - decay)

    def at_weights_wanted(self, runner: Runner) -> None:
        self._swap(runner.model)

    def at_weights_released(self, runner: Runner) -> None:
        self._swap(runner.model)

    def before_save(self, runner: Runner) -> None:
        """Each process has its own statistics, and rank 0's count. Made alike, the average is saved only once."""
        if runner.world_size > 1 and self._fits_model:
            comm.broadcast_tensors(
                [self._average[name] for name, _ in runner.model.named_buffers() if name in self._average]
            )

    def state_dict(self) -> dict[str, Any]:
        return dict(self._average)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self._fits_model = state, False

    def _paired(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        """This process's part of the averages and of the weights. Not before a step, which gives lazy layers theirs."""
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        if not self._fits_model:  # in its device, layout and sharding
            stored, self._fits_model = model.state_dict().keys(), True
            self._average = {
                name: values.detach().clone().copy_(self._average.get(name, values))
                for name, values in own.items()
                if name in stored and values.is_floating_point()
            }
        return [local_shard(each) for each in self._average.values()], [
            local_shard(own[name]) for name in self._average
        ]

    @torch.no_grad()
    def _swap(self, model: nn.Module) -> None:
        """In place, since the optimizer and any wrapper hold the tensors themselves."""
        for average, weight in zip(*self._paired(model), strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)
