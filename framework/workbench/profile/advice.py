"""From a profile to its bottleneck, and the keys that would ease it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from framework.config.node import Config
from framework.data.build import memory_format
from framework.data.loader.loaders import TrainingLoader
from framework.distributed.cores import usable_cores
from framework.registry import BATCH_TRANSFORMS
from framework.solver.build import make_precision
from framework.solver.precision import choose_precision
from framework.tasks.build import task_of
from framework.workbench.profile.timing import Rates

_CONTENDED = 0.8  # of the slower part's own rate

BOTTLENECKS = {
    "loader": "The loader is the bottleneck: the model waits for it.",
    "model": "The model is the bottleneck: the loader keeps up with it.",
    "cores": "The cores are the bottleneck: the loader and the model slow each other down.",
}


@dataclass(frozen=True)
class Change:
    """`value` is as it is typed after the key, or None where only the user can choose it."""

    key: str
    value: str | None
    reason: str


def bottleneck(rates: Rates) -> str:
    if rates.loader < rates.model:
        return "loader"
    return "cores" if rates.together < _CONTENDED * rates.model else "model"


def changes(cfg: Config, device: torch.device, loader: TrainingLoader, rates: Rates) -> list[Change]:
    """The likeliest to help come first."""
    if bottleneck(rates) == "model":
        return list(_for_the_model(cfg, device))
    return list(_for_the_loader(cfg, device, loader, rates))


def _for_the_loader(cfg: Config, device: torch.device, loader: TrainingLoader, rates: Rates) -> Iterator[Change]:
    detects, workers = task_of(cfg).detects, loader.num_workers
    if loader.dataset.indexes and not loader.is_cached:
        yield Change("DATALOADER.CACHE", "true", "decodes each image once, onto the disk, with the same results")
    enough = min(usable_cores(), int(1.25 * max(1, workers) * rates.model / rates.loader) + 1)
    if workers < enough:
        yield Change("DATALOADER.NUM_WORKERS", str(enough), f"there are {workers} now, on {usable_cores()} cores")
    if loader.dataset.indexes and not (detects or cfg.INPUT.REDUCED_DECODING):
        yield Change("INPUT.REDUCED_DECODING", "true", "decodes a large JPEG at a fraction of its size")
    movable = [each.NAME for each in cfg.INPUT.TRAIN_TRANSFORMS if each.NAME in BATCH_TRANSFORMS]
    if movable and not detects and device.type != "cpu":
        yield Change("INPUT.BATCH_TRANSFORMS", None, f"can do {', '.join(movable)} on the device, after a `resize`")
    if cfg.INPUT.TRAIN_TRANSFORMS:
        yield Change("INPUT.TRAIN_TRANSFORMS", None, "put the one that shrinks an image first, and drop the slowest")
    if not loader.dataset.indexes:
        yield Change("DATASETS.TRAIN", None, "the dataset loads its samples itself, so look at its `__getitem__`")


def _for_the_model(cfg: Config, device: torch.device) -> Iterator[Change]:
    detects, is_cuda = task_of(cfg).detects, device.type == "cuda"
    if cfg.INPUT.BATCH_TRANSFORMS and device.type == "cpu":
        yield Change("INPUT.BATCH_TRANSFORMS", None, "on a CPU they take the model's time: use INPUT.TRAIN_TRANSFORMS")
    fastest = choose_precision("auto", device).name
    if make_precision(cfg, device).name != fastest and not cfg.OPT_LEVEL:
        yield Change("SOLVER.PRECISION", "auto", f"this device is fastest in {fastest}")
    if memory_format(cfg) != torch.channels_last and device.type != "mps":
        yield Change(
            "MODEL.CHANNELS_LAST", "true", "speeds up convolutions, if the model calls no `view` on their maps"
        )
    if cfg.MODEL.ACTIVATION_CHECKPOINTING:
        yield Change("MODEL.ACTIVATION_CHECKPOINTING", "false", "spares a second forward pass, if the memory is there")
    if is_cuda:
        for key, value in (("DETERMINISTIC", False), ("CUDNN_ENABLED", True), ("TF32", True)):
            if cfg[key] != value:
                yield Change(key, str(value).lower(), "allows faster kernels")
        if cfg.SOLVER.MICRO_BATCH:
            yield Change("SOLVER.MICRO_BATCH", "0", "fills the GPU better, if the memory is there")
    if not (cfg.MODEL.COMPILE or detects) and device.type != "mps":
        yield Change(
            "MODEL.COMPILE",
            "reduce-overhead" if is_cuda else "true",
            "may pay for its slow start in a long run; it needs a compiler",
        )
    size_key = "INPUT.MIN_SIZE_TRAIN" if detects else "INPUT.SIZE"
    yield Change(size_key, None, "half the side is about a quarter of the work, and changes what is learnt")
