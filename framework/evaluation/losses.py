"""Measuring a model's training losses on a test set."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from framework.data.loader.loaders import EvaluationLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.engine.runner import Runner
from framework.engine.updater import check_losses
from framework.runtime.log import progress_bar
from framework.runtime.seeding import reseed


def mean_losses(runner: Runner, loader: EvaluationLoader) -> dict[str, float]:
    """Returns each loss's mean over the images. The random numbers and the sum do not depend on the world size."""
    batches, own = Prefetcher(loader.padded(), runner.device), []
    try:
        with _loss_mode(runner.model), progress_bar("Validation loss", loader.rounds) as bar:
            for number, batch in zip(itertools.count(runner.rank, runner.world_size), batches):
                runner.stop_if_signalled()
                reseed(runner.cfg.SEED, "validation loss", number, device=runner.device)
                with runner.precision.autocast():
                    losses = check_losses(runner.model(batch.images, batch.targets))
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
def _loss_mode(model: nn.Module) -> Iterator[None]:
    """Puts the model in training mode, where it returns losses, but its norm and dropout layers in evaluation mode."""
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
