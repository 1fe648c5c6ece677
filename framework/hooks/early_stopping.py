"""The hook that ends a run which has stopped improving."""

import math
from typing import Any

from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.errors import UserError, suggest
from framework.evaluation.evaluate import Evaluation
from framework.evaluation.summary import is_lower_better
from framework.registry import HOOKS


@HOOKS.register("early_stopping", _supplied=("evaluation", "best_metric", "result_names"))
class EarlyStopping(Hook):
    """Ends the run once `patience` evaluations in a row have not improved `metric` by more than `min_delta`.

    The metric is by default the one that picks model_best.pth.
    """

    def __init__(
        self,
        patience: int = 3,
        metric: str = "",
        min_delta: float = 0.0,
        evaluation: Evaluation | None = None,
        best_metric: str = "",
        result_names: list[str] | None = None,
    ) -> None:
        if evaluation is None:
            raise UserError("HOOKS: early_stopping has nothing to watch, since DATASETS.TEST is empty.")
        if patience < 1 or min_delta < 0:
            raise UserError(
                f"early_stopping takes a patience from 1 and a min_delta from 0, not {patience} and {min_delta}."
            )
        self._patience, self._metric, self._min_delta = patience, metric or best_metric, min_delta
        self._best: float | None = None
        self._waited = 0
        if result_names is not None:
            self._choose_metric(result_names)

    def after_eval(self, runner: Runner) -> None:
        self._choose_metric(list(runner.results))
        value, sign = runner.results[self._metric], -1 if is_lower_better(self._metric) else 1
        if value is None:
            raise UserError(f"early_stopping watches {self._metric}, which has no value on this data. Name another.")
        self._waited += 1
        if math.isfinite(value) and (self._best is None or sign * (value - self._best) > self._min_delta):
            self._best, self._waited = value, 0
        if self._waited >= self._patience and not runner.finished:
            runner.logger.info(
                f"Stopping early, at step {runner.steps_done}: {self._metric} has not improved in {self._waited} "
                f"evaluations. Its best was {math.nan if self._best is None else self._best:.4g}."
            )
            self._waited = 0  # a run that is extended gets its patience again
            runner.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]

    def _choose_metric(self, names: list[str]) -> None:
        self._metric = self._metric or next(iter(names), "")
        if self._metric not in names:
            raise UserError(f"early_stopping: there is no result {self._metric!r}. {suggest(self._metric, names)}")
