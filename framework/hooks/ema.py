"""The hook that keeps an exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor

from framework import HOOKS, Hook, Runner, UserError

_WARMUP = 10


@HOOKS.register("moving_average")
class MovingAverage(Hook):
    """Keeps an exponential moving average of the weights, which is evaluated and written to the weight files.

    With `warmup`, the decay after t steps is at most (1 + t) / (10 + t), so that the first weights are soon forgotten.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"moving_average's decay is from 0 to under 1, such as 0.999, not {decay}.")
        self._decay, self._warmup = decay, warmup

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        own = dict(runner.model.named_parameters()) | dict(runner.model.named_buffers())
        if not runner.eval_weights:  # not before the first step, which gives lazy layers their weights
            stored = runner.model.state_dict().keys()
            runner.eval_weights = {
                name: each.detach().clone() for name, each in own.items() if name in stored and each.is_floating_point()
            }
        steps, averages = runner.steps_done, runner.eval_weights
        decay = min(self._decay, (1 + steps) / (_WARMUP + steps)) if self._warmup else self._decay
        torch._foreach_lerp_([*map(_local, averages.values())], [_local(own[name]) for name in averages], 1 - decay)


def _local(tensor: Any) -> Tensor:
    """Returns this process's shard under fsdp, and else the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
