"""The evaluation pass."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.loader import EvaluationLoader
from framework.data.prefetcher import Prefetcher
from framework.distributed import group
from framework.distributed.wrapping import share_buffers
from framework.errors import UserError
from framework.files import scalars_as_json, write_text
from framework.log import progress_bar
from framework.solver.precision import Precision
from framework.structures import map_tensors

Results = dict[str, float | None]


@dataclass(frozen=True)
class EvaluationSet:
    """`prefix` goes before the names of its results."""

    prefix: str
    loader: EvaluationLoader
    fingerprint: str


@dataclass(frozen=True)
class Evaluation:
    """Scores a model on every test set.

    Each process predicts whole batches. Rank 0's evaluators see all of them, once and in order, so an
    evaluator needs to know nothing about processes.
    """

    sets: Sequence[EvaluationSet]
    make_evaluators: Callable[[], list[Any]]
    precision: Precision

    def start(self) -> None:
        """Forks the workers. Forked in mid-training, they would keep a copy of every page that it then rewrites."""
        for test_set in self.sets:
            test_set.loader.start()

    def close(self) -> None:
        for test_set in self.sets:
            test_set.loader.close()

    def metric_names(self) -> list[str] | None:
        """The results to come, if every evaluator declares its `metrics`."""
        declared = [getattr(evaluator, "metrics", None) for evaluator in self.make_evaluators()]
        if not all(declared):
            return None
        return [test_set.prefix + name for test_set in self.sets for names in declared for name in names or ()]

    def __call__(self, model: nn.Module) -> Results:
        """Every process calls this, and gets the same results."""
        share_buffers(model)
        results: Results = {}
        with _evaluating(model):
            for test_set in self.sets:
                results |= {test_set.prefix + name: value for name, value in self._score(model, test_set).items()}
        return results

    def _score(self, model: nn.Module, test_set: EvaluationSet) -> Results:
        evaluators = self.make_evaluators()
        batches = Prefetcher(test_set.loader, self.precision.device)
        rounds = itertools.zip_longest(range(test_set.loader.rounds), batches)
        try:
            with progress_bar("Evaluating", test_set.loader.rounds) as bar:
                for _, batch in rounds:
                    mine = None if batch is None else self._predict(model, *batch)
                    for predictions, targets in filter(None, group.gather(mine)):
                        for evaluator in evaluators:
                            evaluator.process(predictions, targets)
                    bar.update()
        finally:
            batches.stop()
        return group.from_main(lambda: _computed(evaluators))

    def _predict(self, model: nn.Module, images: Any, targets: Any) -> tuple[Any, Any]:
        with self.precision.autocast():
            predictions = model(images)
        return map_tensors(_on_host, (predictions, targets))


def describe_results(results: Results) -> str:
    return "  ".join(f"{name} {'n/a' if value is None else format(value, '.4g')}" for name, value in results.items())


def write_results(folder: Path, results: Results) -> Path:
    write_text(folder / "results.json", scalars_as_json(results, indent=2))
    return folder / "results.json"


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.cpu()


def _computed(evaluators: list[Any]) -> Results:
    results = [item for evaluator in evaluators for item in evaluator.compute().items()]
    if repeated := [name for name, count in Counter(name for name, _ in results).items() if count > 1]:
        raise UserError(f"TEST.EVALUATORS: two of them give a result called {repeated[0]!r}. Rename one.")
    return {name: None if value is None else float(value) for name, value in results}


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Restores each module's own mode, since a hook may have frozen some of them."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # a module may do more there than set its flag
        for module, training in modes:
            module.training = training
