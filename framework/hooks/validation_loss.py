"""The hook that measures the training losses on the test sets."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from framework.data.build import make_evaluation_loader
from framework.data.loader.loaders import EvaluationLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.updater import checked_losses
from framework.errors import UserError
from framework.evaluation.evaluate import Evaluation
from framework.registry import HOOKS
from framework.runtime.log import progress_bar
from framework.runtime.seeding import reseed

TOTAL = "total_loss"


@HOOKS.register("validation_loss", _supplied=("evaluation",))
class ValidationLoss(Hook):
    """Adds the model's own losses on DATASETS.TEST to each evaluation's results, as `total_loss` and `losses/NAME`."""

    def __init__(self, evaluation: Evaluation | None = None) -> None:
        if evaluation is None:
            raise UserError("HOOKS: validation_loss has no data, since DATASETS.TEST is empty.")
        self._sets = [each for each in evaluation.sets if getattr(each.dataset.parts[0].samples, "is_annotated", True)]
        self._loaders: list[EvaluationLoader] = []

    def before_run(self, runner: Runner) -> None:
        self._loaders = [make_evaluation_loader(runner.cfg, each.dataset, for_losses=True) for each in self._sets]
        for loader in () if runner.finished else self._loaders:
            loader.start()

    def at_results(self, runner: Runner) -> None:
        with _giving_losses(runner.model):
            for test_set, loader in zip(self._sets, self._loaders, strict=True):
                means = _mean_losses(runner, loader)
                parts = {f"losses/{name}": value for name, value in means.items() if len(means) > 1}
                runner.results |= {
                    test_set.prefix + name: v for name, v in ({TOTAL: sum(means.values())} | parts).items()
                }

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()


def _mean_losses(runner: Runner, loader: EvaluationLoader) -> dict[str, float]:
    """Over images. A batch's random numbers and its place in the sum are the same on any number of processes."""
    batches, own = Prefetcher(loader.padded(), runner.device), []
    try:
        with progress_bar("Validation loss", loader.rounds) as bar:
            for number, batch in zip(itertools.count(runner.rank, runner.world_size), batches):
                runner.stop_if_signalled()
                reseed(runner.cfg.SEED, "validation loss", number, device=runner.device)
                with runner.precision.autocast():
                    losses = checked_losses(runner.model(batch.images, batch.targets))
                if batch.size:
                    own.append((number, batch.size, {name: float(loss) for name, loss in losses.items()}))
                bar.update()
    finally:
        batches.stop()
    rows = sorted(itertools.chain.from_iterable(comm.all_gather_object(own)))
    sums: dict[str, float] = defaultdict(float)
    for _, size, values in rows:
        for name, value in values.items():
            sums[name] += size * value
    return {name: total / sum(size for _, size, _ in rows) for name, total in sums.items()}


@contextmanager
def _giving_losses(model: nn.Module) -> Iterator[None]:
    """A model returns losses only in training mode. Its norm and dropout layers still act as in evaluation."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    for module, _ in modes:
        name = type(module).__name__
        if isinstance(module, _NormBase) or name.startswith(("Drop", "StochasticDepth")) or "Dropout" in name:
            module.training = False
    model.training = True
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for buffer, values in buffers:
            buffer.copy_(values)
