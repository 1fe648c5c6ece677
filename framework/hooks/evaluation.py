"""The hook that evaluates during training."""

import math
from pathlib import Path
from typing import Any

from framework.checkpoint.record import BEST_WEIGHTS, RunRecord
from framework.distributed import comm
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.evaluation.directions import Criteria
from framework.evaluation.evaluate import Evaluation
from framework.evaluation.summary import Results, describe_results, write_results
from framework.metric_directions import is_better, write_directions
from framework.registry import HOOKS
from framework.runtime.seeding import reseed
from framework.weights.weight_file import write_weights

_KEYS = "TEST.BEST_METRIC", "TEST.BEST_MODE"


@HOOKS.register("evaluation", _supplied=("evaluation", "eval_period", "record", "criteria"))
class Evaluate(Hook):
    """Evaluates DATASETS.TEST every period and at the end, and writes results.json and model_best.pth."""

    priority = "LOW"

    def __init__(
        self, output_dir: Path, evaluation: Evaluation, eval_period: int, record: RunRecord, criteria: Criteria
    ) -> None:
        self._folder, self._evaluation, self._period, self._record = output_dir, evaluation, eval_period, record
        self._criteria = criteria
        self._best: float | None = None
        self._latest: Results = {}
        criteria.check("", None, *_KEYS)

    def before_run(self, runner: Runner) -> None:
        runner.results = self._latest
        if self._best is not None and not comm.run_on_rank0((self._folder / BEST_WEIGHTS).exists):
            runner.logger.warning(f"{self._folder / BEST_WEIGHTS} is gone. It will be the best from here on.")
            self._best = None
        if self._latest and runner.rank == 0:
            write_results(self._folder, self._latest)  # the file may be of a later step, which was lost
        if not runner.finished:
            self._evaluation.start()

    def at_evaluate(self, runner: Runner) -> None:
        if not runner.is_due(self._period):
            return
        runner.call("at_evaluation_start")
        reseed(runner.cfg.SEED, "evaluation", runner.steps_done, runner.rank, device=runner.device)
        runner.call("at_weights_wanted")
        runner.call("before_eval")
        runner.results = self._latest = self._evaluation(runner.model, runner.stop_if_signalled)
        runner.call("at_results")
        if self._latest:  # a test set with no annotations gives none
            self._report(runner)
            self._keep_if_best(runner)
        runner.notify("after_eval")
        runner.call("at_weights_released")

    def at_finish(self, runner: Runner) -> None:
        if self._best is not None:
            runner.logger.info(f"The best {self._deciding()[0]} is {self._best:.4g}, in {self._folder / BEST_WEIGHTS}")

    def close(self) -> None:
        self._evaluation.close()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._latest = state["best"], state["latest"]

    def _report(self, runner: Runner) -> None:
        described = describe_results(self._latest, with_classes=runner.finished)
        runner.logger.info(f"Evaluation at step {runner.steps_done}: {described}")
        for name, value in self._latest.items():
            if value is not None:
                runner.add_scalar(f"val/{name}", value)
        if runner.rank == 0:
            write_directions(self._folder, {**self._criteria.directions, **dict([self._deciding()])})
            write_results(self._folder, self._latest)

    def _deciding(self) -> tuple[str, str]:
        """Returns the result that picks the best weights, and its direction."""
        return self._criteria.choose("", None, list(self._latest), *_KEYS)

    def _keep_if_best(self, runner: Runner) -> None:
        (metric, direction), record = self._deciding(), self._record
        value = self._latest[metric]
        if value is None or not math.isfinite(value):
            runner.logger.warning(f"{metric} has no value, so it cannot choose {BEST_WEIGHTS}.")
        elif self._best is None or is_better(value, self._best, direction):
            self._best, file = value, self._folder / BEST_WEIGHTS
            runner.call("before_save")
            write_weights(file, runner.model, record.config, record.vocabulary, runner.steps_done, record.split)
