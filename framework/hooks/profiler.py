"""The hook that records a torch.profiler trace."""

from pathlib import Path
from typing import Any

from torch import profiler

from framework import HOOKS, Hook, Runner, UserError, atomic_write

_OPERATORS_LISTED = 30


@HOOKS.register("profiler", affects_training=False)
class Profiler(Hook):
    """Traces `steps` steps, after the first `start`, into profile/ with a table of the costliest operators."""

    def __init__(
        self, output_dir: Path, start: int = 10, steps: int = 5, memory: bool = False, stacks: bool = False
    ) -> None:
        if start < 0 or steps < 1:
            raise UserError(f"profiler takes a start from 0 and steps from 1, not {start} and {steps}.")
        self._folder, self._start, self._steps = output_dir / "profile", start, steps
        self._memory, self._stacks = memory, stacks
        self._recording: profiler.profile | None = None
        self._last_step = 0
        self._is_done = False

    def before_train_iter(self, runner: Runner) -> None:
        """Starts the trace. A short run is traced at its end. A trace that a kill has cut short is redone."""
        if self._is_done or self._recording or runner.iter < min(self._start, runner.max_iters - self._steps):
            return
        activities = [profiler.ProfilerActivity.CPU]
        if runner.device.type == "cuda":
            activities.append(profiler.ProfilerActivity.CUDA)
        self._last_step = runner.iter + self._steps
        self._recording = profiler.profile(
            activities=activities, record_shapes=True, profile_memory=self._memory, with_stack=self._stacks
        )
        self._recording.start()

    def before_pause(self, runner: Runner) -> None:
        """Ends the trace early, since a whole evaluation would make it gigabytes long."""
        self._finish(runner)

    def after_train_iter(self, runner: Runner) -> None:
        if runner.steps_done >= self._last_step:
            self._finish(runner)

    def after_run(self, runner: Runner) -> None:
        self._finish(runner)

    def close(self) -> None:
        if self._recording:
            self._recording.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"is_done": self._is_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_done = state["is_done"]

    def _finish(self, runner: Runner) -> None:
        if not (recording := self._recording):
            return
        runner.synchronize()
        self._recording, self._is_done = None, True
        recording.stop()
        with atomic_write(self._folder / f"trace_rank{runner.rank}.json") as partial:
            recording.export_chrome_trace(str(partial))
        order = "self_device_time_total" if runner.device.type == "cuda" else "self_cpu_time_total"
        table = recording.key_averages().table(sort_by=order, row_limit=_OPERATORS_LISTED)
        with atomic_write(self._folder / f"operators_rank{runner.rank}.txt") as partial:
            partial.write_text(table, encoding="utf-8")
        first = self._last_step - self._steps + 1
        runner.logger.info(f"The trace of steps {first} to {runner.steps_done} is in {self._folder}")
