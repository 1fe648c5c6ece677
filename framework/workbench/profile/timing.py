"""Times a config's loader alone, its model alone, and both together."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from framework.config.node import Config
from framework.data.build import make_training_loader
from framework.data.datasets.build import build_training_set
from framework.data.images.normalize import PixelFormat
from framework.data.loader.loaders import TrainingLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed.device import synchronize
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.train_step import build_step
from framework.modeling.build import build_starting_model, settle_task_keys
from framework.runtime.log import logger
from framework.solver.build import make_optimizer
from framework.structures import Batch, map_tensors

_ENDLESS = 10**9  # steps
_HELD_BATCHES = 4  # that the model repeats when it is timed alone
_QUEUED = 2  # batches that each worker may have ready


@dataclass(frozen=True)
class Throughput:
    """Holds three speeds in images a second, and the fraction of the time together that was spent waiting for data."""

    loader: float
    model: float
    together: float
    waited: float


class _Meter:
    """Counts whole `rounds` of batches for at least `seconds`, after `warm_up` batches that do not count."""

    def __init__(self, seconds: float, warm_up: int, rounds: int, wait: Callable[[], None] = lambda: None) -> None:
        self._seconds, self._rounds, self._wait = seconds, rounds, wait
        self._batches, self._images, self._started = -warm_up, 0, 0.0
        self.rate = self.elapsed = self.waited = 0.0

    def is_done_with(self, images: int, waited: float = 0.0) -> bool:
        self._batches += 1
        if self._batches == 0:
            self._wait()
            self._started = time.perf_counter()
        if self._batches <= 0:
            return False
        self._images, self.waited = self._images + images, self.waited + waited
        if self._batches % self._rounds or time.perf_counter() - self._started < self._seconds:
            return False
        self._wait()
        self.elapsed = time.perf_counter() - self._started
        self.rate = self._images / self.elapsed
        return True


class _Stopper(Hook):
    def __init__(self, meter: _Meter) -> None:
        self._meter = meter

    def after_train_iter(self, runner: Runner) -> None:
        if self._meter.is_done_with(runner.batch.size, runner.data_seconds):
            runner.request_stop()


def measure(cfg: Config, device: torch.device, seconds: float) -> tuple[Throughput, TrainingLoader]:
    """Times each of the three for at least `seconds`. Nothing is evaluated or saved."""
    cfg = cfg.thawed()
    cfg.SOLVER.MAX_ITER = _ENDLESS
    dataset = build_training_set(cfg)
    settle_task_keys(cfg, dataset.task)
    with closing(make_training_loader(cfg, dataset)) as loader:
        # Workers deliver in turns, and only whole turns give their true speed.
        workers = max(1, loader.num_workers)
        logger.info("Timing the loader alone.")
        alone = _Meter(seconds, workers, workers)
        next(batch for batch in loader if alone.is_done_with(batch.size))
        loader.close()

        loader.seek(0)
        held = list(itertools.islice(loader, min(_HELD_BATCHES, loader.iters_per_epoch)))
        loader.close()
        model = build_starting_model(cfg, loader.dataset.vocabulary)
        optimizer, step = make_optimizer(cfg, model), build_step(cfg, loader.classes, device)
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # the same work, and a few batches over and over cannot make it diverge

        def time_training(batches: Iterable[Any], warm_up: int) -> _Meter:
            meter = _Meter(seconds, warm_up, 1, lambda: synchronize(device))
            runner = Runner(model, step, cfg, device, optimizer, None)
            runner.register_hook(_Stopper(meter))
            runner.run(batches, _ENDLESS)
            return meter

        logger.info("Timing the model alone.")
        copies = Prefetcher(_Repeated(held, loader.pixel_format), device)
        # Autotuning, compiling and recording a graph take a pass each.
        by_model = time_training(copies, 3 * len(held) if device.type == "cuda" or cfg.MODEL.COMPILE else 1)
        held.clear()
        logger.info("Timing both together.")
        both = time_training(Prefetcher(loader, device), workers if device.type == "cpu" else _QUEUED * workers)
    return Throughput(alone.rate, by_model.rate, both.rate, both.waited / both.elapsed), loader


@dataclass(frozen=True)
class _Repeated:
    """Repeats batches that are in memory, so that only what is done on the device counts as the model's."""

    batches: list[Batch]
    pixel_format: PixelFormat

    def __iter__(self) -> Iterator[Batch]:
        for batch in itertools.cycle(self.batches):
            # A step may change its targets in place. Its images are made anew from these.
            yield batch.map_streams(lambda each: each.holding(each.images, map_tensors(torch.clone, each.targets)))
