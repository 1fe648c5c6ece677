"""The `Validator`, through which hooks evaluate a run on its test sets."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from framework.data.datasets.joined import Dataset
from framework.data.loader.loaders import EvaluationLoader
from framework.distributed import comm
from framework.engine.runner import Runner
from framework.errors import UserError, suggest
from framework.evaluation.evaluate import Evaluation
from framework.evaluation.losses import mean_losses
from framework.evaluation.summary import Results, describe_results, write_results
from framework.metric_directions import Directions, write_directions


class Validator:
    """Evaluates a runner's model on DATASETS.TEST, and knows whether lower or higher is better for each result.

    Attributes:
        prefixes: what goes before the names of each test set's results. The first is empty.
        directions: `min` or `max`, for the results that have declared one.
        best_metric: TEST.BEST_METRIC, or else the first result if its name is known beforehand.
        best_mode: TEST.BEST_MODE.
    """

    describe = staticmethod(describe_results)

    def __init__(
        self,
        evaluation: Evaluation,
        make_loss_loader: Callable[[Dataset], EvaluationLoader],
        folder: Path,
        best_metric: str,
        best_mode: str | None,
    ) -> None:
        self._evaluation, self._make_loss_loader, self._folder = evaluation, make_loss_loader, folder
        self.prefixes = [test_set.prefix for test_set in evaluation.sets]
        self.directions = evaluation.directions()
        self.best_metric, self.best_mode = best_metric or evaluation.first_metric(), best_mode
        self._names = evaluation.metric_names()  # None unless every evaluator lists its `metrics`
        self._added: list[Callable[[Runner], Mapping[str, float]]] = []
        self._loss_loaders: dict[str, EvaluationLoader] = {}

    def add_results(self, measure: Callable[[Runner], Mapping[str, float]], directions: Directions) -> None:
        """Adds what `measure(runner)` returns to every evaluation's results. Call it from a hook's constructor.

        `directions` has `min` or `max` for each of those results that may pick the best model or stop the run.
        """
        self._added.append(measure)
        self.directions |= directions
        self._names = self._names and [*self._names, *directions]

    def start(self, for_losses: bool = False) -> None:
        """Forks the workers of `evaluate`, or of `mean_losses`. That takes less memory before training than later."""
        if not for_losses:
            self._evaluation.start()
            return
        for loader in self._get_loss_loaders().values():
            loader.start()

    def evaluate(self, runner: Runner) -> Results:
        """Returns the model's results by name. It is collective, and a signal stops it between two batches."""
        results = self._evaluation(runner.model, runner.stop_if_signalled)
        for measure in self._added:
            results.update(measure(runner))
        return results

    def mean_losses(self, runner: Runner) -> dict[str, dict[str, float]]:
        """Returns the model's mean training losses on each annotated test set, by its prefix. It is collective."""
        return {prefix: mean_losses(runner, loader) for prefix, loader in self._get_loss_loaders().items()}

    def choose_metric(
        self, results: Iterable[str] | None = None, metric: str = "", mode: str | None = None, hook: str = ""
    ) -> tuple[str, str]:
        """Returns a result's name and its direction, `min` or `max`. It refuses an unknown name or direction.

        Args:
            results: the names to choose from. By default they are those that the evaluators declare.
            metric, mode: the choice. By default it is the one that picks the best model.
            hook: for messages, the hook whose arguments those two are.
        """
        if results is None and self._names == []:  # a test set with no annotations gives no results
            return "", ""
        names = self._names if results is None else list(results)
        key, mode_key = (hook, "its argument `mode`") if hook else ("TEST.BEST_METRIC", "TEST.BEST_MODE")
        best = self.best_metric or next(iter(names or ()), "")
        metric = metric or best
        if metric and names is not None and metric not in names:
            raise UserError(f"{key}: there is no result {metric!r}. {suggest(metric, names)}")
        mode = mode or (self.best_mode if metric == best else None) or self.directions.get(metric)
        if not mode:
            name, shown = (metric, repr(metric)) if metric else ("NAME", "the first result")
            raise UserError(
                f"{key}: nothing says whether lower or higher is better for {shown}. "
                f'Add `lower_is_better = ("{name}",)` or `higher_is_better = ("{name}",)` to its evaluator\'s class, '
                f"or set {mode_key} to min or max."
            )
        return metric, mode

    def write_results(self, results: Results, with_directions: bool = False) -> None:
        """Writes results.json on rank 0 and, if asked, directions.json."""
        if comm.rank() == 0:
            if with_directions:
                write_directions(self._folder, self.directions | dict([self.choose_metric(results)]))
            write_results(self._folder, results)

    def close(self) -> None:
        """Ends the workers."""
        self._evaluation.close()
        for loader in self._loss_loaders.values():
            loader.close()

    def _get_loss_loaders(self) -> dict[str, EvaluationLoader]:
        self._loss_loaders = self._loss_loaders or {
            each.prefix: self._make_loss_loader(each.dataset)
            for each in self._evaluation.sets
            if getattr(each.dataset.parts[0].samples, "is_annotated", True)
        }
        return self._loss_loaders
