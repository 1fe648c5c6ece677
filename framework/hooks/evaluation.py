"""The hook that evaluates during training."""

import math
from pathlib import Path
from typing import Annotated, Any

from framework import HOOKS, Checkpointer, Hook, Runner, Supplied, Validator, comm

_BEST_WEIGHTS = "model_best.pth"


@HOOKS.register("evaluation", needs_test_set=True)
class Evaluate(Hook):
    """Evaluates DATASETS.TEST every period and at the end, and writes results.json and model_best.pth."""

    priority = "LOW"

    def __init__(
        self,
        output_dir: Path,
        validator: Annotated[Validator, Supplied()],
        checkpointer: Annotated[Checkpointer, Supplied()],
        period: Annotated[int, Supplied("TEST.EVAL_PERIOD")],
    ) -> None:
        self._validator, self._checkpointer, self._period = validator, checkpointer, period
        self._best_file = output_dir / _BEST_WEIGHTS
        self._best: float | None = None
        self._latest: dict[str, float | None] = {}

    def before_run(self, runner: Runner) -> None:
        runner.results = self._latest
        if self._best is not None and not comm.run_on_rank0(self._best_file.exists):
            runner.logger.warning(f"{self._best_file} is gone. It will be the best from here on.")
            self._best = None
        if self._latest:
            self._validator.write_results(self._latest)  # the file may be of a later step, which was lost
        if not runner.finished:
            self._validator.start()

    def before_iter_end(self, runner: Runner) -> None:
        if runner.is_due(self._period):
            with runner.evaluating():
                runner.results = self._latest = self._validator.evaluate(runner)
                if self._latest:  # a test set with no annotations gives none
                    self._report(runner)
                    self._keep_if_best(runner)

    def before_exit(self, runner: Runner) -> None:
        if self._best is not None:
            metric, _ = self._validator.choose_metric(self._latest)
            runner.logger.info(f"The best {metric} is {self._best:.4g}, in {self._best_file}")

    def close(self) -> None:
        self._validator.close()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._latest = state["best"], state["latest"]

    def _report(self, runner: Runner) -> None:
        described = self._validator.describe(self._latest, with_classes=runner.finished)
        runner.logger.info(f"Evaluation at step {runner.steps_done}: {described}")
        for name, value in self._latest.items():
            if value is not None:
                runner.add_scalar(f"val/{name}", value)
        self._validator.write_results(self._latest, with_directions=True)

    def _keep_if_best(self, runner: Runner) -> None:
        metric, mode = self._validator.choose_metric(self._latest)
        value = self._latest[metric]
        if value is None or not math.isfinite(value):
            runner.logger.warning(f"{metric} has no value, so it cannot choose {_BEST_WEIGHTS}.")
        elif self._best is None or (value < self._best if mode == "min" else value > self._best):
            self._best = value
            self._checkpointer.write_weights(runner, _BEST_WEIGHTS)
