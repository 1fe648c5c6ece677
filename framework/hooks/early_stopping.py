"""The hook that ends a run which has stopped improving."""

import math
from typing import Annotated, Any, Literal

from framework import HOOKS, Hook, Runner, Supplied, UserError, Validator


@HOOKS.register("early_stopping")
class EarlyStopping(Hook):
    """Ends the run once `patience` evaluations in a row have not improved `metric` by more than `min_delta`.

    The metric is by default the one that picks model_best.pth. `mode` overrides the direction that it declares.
    """

    def __init__(
        self,
        patience: int = 3,
        metric: str = "",
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        validator: Annotated[Validator | None, Supplied()] = None,
    ) -> None:
        if validator is None:
            raise UserError("HOOKS: early_stopping has nothing to watch, since DATASETS.TEST is empty.")
        if patience < 1 or min_delta < 0:
            raise UserError(
                f"early_stopping takes a patience from 1 and a min_delta from 0, not {patience} and {min_delta}."
            )
        self._patience, self._metric, self._min_delta = patience, metric, min_delta
        self._mode, self._validator = mode, validator
        self._best: float | None = None
        self._waited = 0

    def before_restore(self, runner: Runner) -> None:
        """Refuses a mistyped metric. That has to wait until every hook is built, since a hook may add results."""
        self._validator.choose_metric(None, self._metric, self._mode, "early_stopping")

    def after_eval(self, runner: Runner) -> None:
        self._metric, mode = self._validator.choose_metric(runner.results, self._metric, self._mode, "early_stopping")
        value = runner.results.get(self._metric)
        if value is None:
            raise UserError(f"early_stopping watches {self._metric}, which has no value on this data. Name another.")
        self._waited += 1
        gain = math.inf if self._best is None else self._best - value if mode == "min" else value - self._best
        if math.isfinite(value) and gain > self._min_delta:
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
