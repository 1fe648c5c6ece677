"""The hook that stops a run that has diverged."""

import math
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from framework import HOOKS, Hook, Runner, comm

_ADVICE = "Nothing was saved from these weights. Check the data, or try a lower SOLVER.BASE_LR or gradient clipping."
# A dynamic loss scale halves at each skipped step, so by then it has tried every useful value.
_MOST_SKIPPED = 50


@HOOKS.register("finite_guard", affects_training=False)
class FiniteGuard(Hook):
    """Stops the run on a loss or weight that is not finite, before it can be saved.

    It checks the losses with each line of metrics, so that no step waits for the device, and before any save or
    evaluation. A step that fp16's loss scaler has skipped changed no weight, so only a long row of them stops the run.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._checked_until = 0
        self._exempt: set[str] = set()
        self._reads_at_once = False
        self._skipped_in_a_row, self._has_skipped = 0, False

    def before_run(self, runner: Runner) -> None:
        # Some models keep infinities on purpose, as in an attention mask.
        self._exempt = set(_find_non_finite(runner))
        self._checked_until = runner.steps_done
        self._reads_at_once = runner.device.type == "cpu" and runner.world_size == 1

    def after_train_iter(self, runner: Runner) -> None:
        if self._reads_at_once:
            self._check_losses(runner)

    def after_log(self, runner: Runner) -> None:
        self._check_losses(runner)

    def before_save(self, runner: Runner) -> None:
        self._check_losses(runner)
        # A finite loss can have an infinite gradient, which only the next step's loss would show.
        damaged = [name for name in _find_non_finite(runner) if name not in self._exempt]
        if damaged:
            raise FloatingPointError(f"The weight {damaged[0]} is not finite after step {runner.steps_done}. {_ADVICE}")

    before_eval = before_save

    def after_run(self, runner: Runner) -> None:
        if self._skipped_in_a_row > 1:
            runner.logger.warning(f"The last {self._skipped_in_a_row} steps overflowed fp16, and changed no weight.")

    def _check_losses(self, runner: Runner) -> None:
        for losses in runner.read_losses(after=self._checked_until):
            step = self._checked_until = losses.step
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if losses.was_skipped else 0
            if losses.was_skipped:
                self._note_skipped(runner, step)
                continue
            for name, value in losses.values.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"The loss {name} is {value} at step {step}. {_ADVICE}")

    def _note_skipped(self, runner: Runner, step: int) -> None:
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise FloatingPointError(
                f"The {_MOST_SKIPPED} steps up to step {step} have all overflowed fp16. Try SOLVER.PRECISION bf16, a "
                "lower SOLVER.BASE_LR or, if it is fixed, a lower SOLVER.LOSS_SCALE."
            )
        if not self._has_skipped:
            self._has_skipped = True
            runner.logger.info(f"Step {step} overflowed fp16, and was skipped. That is usual now and then.")


def _find_non_finite(runner: Runner) -> list[str]:
    """Returns the names of the model's tensors that have a NaN or an infinity, on any process if it is sharded."""
    named: list[tuple[str, Any]] = [*runner.model.named_parameters(), *runner.model.named_buffers()]
    named += runner.step_parameters.trained.items()
    tensors = {name: each.detach() for name, each in named if not is_lazy(each) and each.is_floating_point()}
    shards = {name: each.to_local() for name, each in tensors.items() if hasattr(each, "to_local")}
    tensors |= shards
    if not tensors:
        return []
    # A finite sum rules a tensor out in one pass, and all sums cost one wait for the device.
    sums = torch.stack([tensor.sum().float().to(runner.device) for tensor in tensors.values()]).tolist()
    suspects = [name for name, total in zip(tensors, sums, strict=True) if not math.isfinite(total)]
    found = [name for name in suspects if not tensors[name].isfinite().all()]
    return [name for names in comm.all_gather_object(found) for name in names] if shards else found
