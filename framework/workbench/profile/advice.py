"""Names a profile's bottleneck, and the config keys that would ease it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from framework.config.node import Config
from framework.data.build import memory_format
from framework.data.loader.loaders import TrainingLoader
from framework.distributed.cores import usable_cores
from framework.registry import TRANSFORMS
from framework.registry.component import Component
from framework.solver.build import make_precision
from framework.solver.precision import choose_precision
from framework.tasks.task import Task
from framework.workbench.profile.timing import Throughput

_CONTENDED = 0.8  # below this fraction of the model's own throughput, the two compete for the cores

BOTTLENECKS = {
    "loader": "The loader is the bottleneck: the model waits for it.",
    "model": "The model is the bottleneck: the loader keeps up with it.",
    "cores": "The cores are the bottleneck: the loader and the model slow each other down.",
}


@dataclass(frozen=True)
class Change:
    """Suggests a setting. `value` is as it is typed after the key, or None where only the user can choose it."""

    key: str
    value: str | None
    reason: str


def find_bottleneck(speeds: Throughput) -> str:
    if speeds.loader < speeds.model:
        return "loader"
    return "cores" if speeds.together < _CONTENDED * speeds.model else "model"


def suggest_changes(cfg: Config, device: torch.device, loader: TrainingLoader, speeds: Throughput) -> list[Change]:
    """Returns the settings to try, with the likeliest to help first."""
    if find_bottleneck(speeds) == "model":
        return list(_for_the_model(cfg, device, loader.dataset.task))
    return list(_for_the_loader(cfg, device, loader, speeds))


def _for_the_loader(cfg: Config, device: torch.device, loader: TrainingLoader, speeds: Throughput) -> Iterator[Change]:
    is_spatial, workers = loader.dataset.task.has_spatial_targets, loader.num_workers
    if loader.dataset.indexes and not loader.is_cached:
        yield Change("DATALOADER.CACHE", "true", "decodes each image once, onto the disk, with the same results")
    enough = min(usable_cores(), int(1.25 * max(1, workers) * speeds.model / speeds.loader) + 1)
    if workers < enough:
        yield Change("DATALOADER.NUM_WORKERS", str(enough), f"there are {workers} now, on {usable_cores()} cores")
    if loader.dataset.indexes and not (is_spatial or cfg.INPUT.REDUCED_DECODING):
        yield Change("INPUT.REDUCED_DECODING", "true", "decodes a large JPEG at a fraction of its size")
    movable = [each.NAME for each in cfg.INPUT.TRAIN_TRANSFORMS if Component(TRANSFORMS, each).entry.options["batched"]]
    if movable and not is_spatial and device.type != "cpu":
        yield Change("INPUT.BATCH_TRANSFORMS", None, f"can do {', '.join(movable)} on the device, after a `resize`")
    if cfg.INPUT.TRAIN_TRANSFORMS:
        yield Change("INPUT.TRAIN_TRANSFORMS", None, "put the one that shrinks an image first, and drop the slowest")
    if not loader.dataset.indexes:
        yield Change("DATASETS.TRAIN", None, "the dataset loads its samples itself, so look at its `__getitem__`")


def _for_the_model(cfg: Config, device: torch.device, task: Task) -> Iterator[Change]:
    is_cuda = device.type == "cuda"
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
    if not cfg.MODEL.COMPILE and task.has_steady_shapes(False) and device.type != "mps":
        yield Change(
            "MODEL.COMPILE",
            "reduce-overhead" if is_cuda else "true",
            "may pay for its slow start in a long run; it needs a compiler",
        )
    by_short_side = any(Component(TRANSFORMS, each).takes("short_sides") for each in cfg.INPUT.TRAIN_TRANSFORMS)
    size_key = "INPUT.MIN_SIZE_TRAIN" if by_short_side else "INPUT.SIZE"
    yield Change(size_key, None, "half the side is about a quarter of the work, and changes what is learnt")
