"""The evaluation pass."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from framework.data.datasets.joined import Dataset
from framework.data.loader.loaders import EvaluationLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.errors import UserError, is_out_of_memory
from framework.evaluation.predict import predict_batch
from framework.evaluation.summary import Results
from framework.evaluation.worst_images import WorstImageWriter
from framework.runtime.log import progress_bar
from framework.solver.precision import Precision
from framework.structures import Batch
from framework.tasks.task import Task


@dataclass(frozen=True)
class EvaluationSet:
    """One test set, with its loader and its evaluators. `prefix` goes before the names of its results."""

    prefix: str
    loader: EvaluationLoader
    make_evaluators: Callable[[], list[Any]]
    dataset: Dataset
    worst_images: WorstImageWriter


@dataclass(frozen=True)
class Evaluation:
    """Scores a model on every test set.

    Each rank predicts whole batches. Rank 0's evaluators see all of them, once and in order, so an evaluator needs to
    know nothing about ranks. One that has `merge` sees only its own rank's, and rank 0's then gets the others' states.
    """

    sets: Sequence[EvaluationSet]
    precision: Precision

    def start(self) -> None:
        """Forks the workers. Forked in mid-training, they would keep a copy of every page that it then rewrites."""
        for test_set in self.sets:
            test_set.loader.start()

    def close(self) -> None:
        for test_set in self.sets:
            test_set.loader.close()

    def metric_names(self) -> list[str] | None:
        """Returns the names of the results to come, if every evaluator declares its `metrics`."""
        declared = [
            (test_set.prefix, getattr(evaluator, "metrics", None))
            for test_set in self.sets
            for evaluator in test_set.make_evaluators()
        ]
        if any(names is None for _, names in declared):
            return None
        return [prefix + name for prefix, names in declared for name in names or ()]

    def directions(self) -> dict[str, str]:
        """Returns `min` or `max` for each result whose evaluator declares which is better."""
        return {
            test_set.prefix + name: direction
            for test_set in self.sets
            for evaluator in test_set.make_evaluators()
            for name, direction in _declared_directions(evaluator).items()
        }

    def first_metric(self) -> str:
        """Returns the first evaluator's first result, as far as it declares any."""
        first = self.sets[0].make_evaluators()[0]
        return next(iter(getattr(first, "metrics", None) or _declared_directions(first)), "")

    def __call__(self, model: nn.Module, before_batch: Callable[[], None] = lambda: None) -> Results:
        """Returns the results, on every rank. It is collective, and all ranks call `before_batch` equally often."""
        comm.broadcast_buffers(model)
        results: Results = {}
        with _evaluating(model):
            for test_set in self.sets:
                scores = self._score(model, test_set, before_batch)
                results |= {test_set.prefix + name: value for name, value in scores.items()}
        return results

    def _score(self, model: nn.Module, test_set: EvaluationSet, before_batch: Callable[[], None]) -> Results:
        evaluators, task = test_set.make_evaluators(), test_set.dataset.task
        local = [each for each in evaluators if hasattr(each, "merge")]
        central, mistakes = [each for each in evaluators if not hasattr(each, "merge")], task.rank_mistakes()
        # A sharded model runs only if every process runs it.
        needs_all = is_sharded(model)
        batches = Prefetcher(test_set.loader.padded() if needs_all else test_set.loader, self.precision.device)
        rounds = itertools.zip_longest(range(test_set.loader.rounds), batches)
        try:
            with progress_bar("Evaluating", test_set.loader.rounds) as bar:
                for number, batch in rounds:
                    before_batch()
                    own: Any = None if batch is None else self._predict(task, model, batch)
                    for evaluator in local if own else ():
                        evaluator.process(*own)
                    by_rank: list[Any] = comm.gather_object(own) if central or mistakes else []
                    for rank, predicted in enumerate(by_rank):
                        for evaluator in central if predicted else ():
                            evaluator.process(*predicted)
                        if predicted and mistakes:
                            mistakes.add(test_set.loader.positions(number, rank), *predicted)
                    bar.update()
        finally:
            batches.stop()
        for evaluator in local if comm.world_size() > 1 else ():
            for state in comm.gather_object(evaluator.state_dict() if comm.rank() else None)[1:]:
                evaluator.merge(state)
        results = comm.run_on_rank0(lambda: _compute(evaluators))
        if mistakes and comm.rank() == 0:
            test_set.worst_images.write(mistakes)
        return results

    def _predict(self, task: Task, model: nn.Module, batch: Batch) -> Any:
        """Returns (predictions, targets), or None for a dummy batch."""
        try:
            predicted = predict_batch(task, model, batch.images, batch.targets, self.precision)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UserError(
                    f"Out of memory in evaluation. Lower TEST.IMS_PER_BATCH. PyTorch says: {error}"
                ) from error
            raise
        return predicted if batch.size else None


def _declared_directions(evaluator: Any) -> dict[str, str]:
    directions: dict[str, str] = {}
    for attribute, direction in (("higher_is_better", "max"), ("lower_is_better", "min")):
        names = getattr(evaluator, attribute, None)
        if isinstance(names, str | Collection):  # a torchmetrics metric has a flag of that name
            directions |= dict.fromkeys([names] if isinstance(names, str) else names, direction)
    return directions


def _compute(evaluators: list[Any]) -> Results:
    results = [item for evaluator in evaluators for item in evaluator.compute().items()]
    if repeated := [name for name, count in Counter(name for name, _ in results).items() if count > 1]:
        raise UserError(f"TEST.EVALUATORS: two of them give a result called {repeated[0]!r}. Rename one.")
    return {name: None if value is None else float(value) for name, value in results}


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Sets evaluation mode, and then restores each module's own mode, since a hook may have frozen some."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # a module may do more there than set its flag
        for module, training in modes:
            module.training = training
