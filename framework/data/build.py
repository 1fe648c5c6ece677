"""Building the loaders from a config."""

from collections.abc import Sequence

import torch

from framework.components import Component
from framework.config.derived import global_batch_size, run_length
from framework.config.node import Config
from framework.data.batch_maker import BatchMaker
from framework.data.datasets import Dataset, build_training_set
from framework.data.loader import EvaluationLoader, TrainingLoader
from framework.data.pixels import PixelFormat
from framework.data.sampler import TrainingSampler, evaluation_plans
from framework.data.workers import Workers
from framework.distributed import group
from framework.distributed.device import choose_device
from framework.distributed.environment import cores_per_process, placement
from framework.errors import UserError
from framework.plugins import import_plugins
from framework.process import raise_open_file_limit
from framework.registry import MODELS, TRANSFORMS

_MAX_DEFAULT_WORKERS = 16


def make_data_loader(cfg: Config) -> TrainingLoader:
    """The loader of DATASETS.TRAIN. Its workers start with the first batch."""
    import_plugins(cfg.PLUGINS)
    dataset = build_training_set(cfg)
    sampler = TrainingSampler(len(dataset), global_batch_size(cfg, group.world_size()), cfg.SEED)
    workers = _workers(cfg, dataset, cfg.INPUT.TRAIN_TRANSFORMS)
    return TrainingLoader(
        dataset, sampler, workers, _pixel_format(cfg, "DATASETS.TRAIN"), run_length(cfg, sampler.iters_per_epoch)
    )


def make_evaluation_loader(cfg: Config, dataset: Dataset) -> EvaluationLoader:
    plans = evaluation_plans(len(dataset), cfg.TEST.IMS_PER_BATCH, cfg.SEED)
    return EvaluationLoader(
        plans, _workers(cfg, dataset, cfg.INPUT.TEST_TRANSFORMS), _pixel_format(cfg, "DATASETS.TEST")
    )


def model_task(cfg: Config) -> str:
    return _model_option(cfg, "task")


def memory_format(cfg: Config) -> torch.memory_format:
    """Channels-last is faster, but breaks a model that calls `view` on a feature map, so a model opts in."""
    chosen = cfg.MODEL.CHANNELS_LAST
    channels_last = _model_option(cfg, "channels_last") if chosen is None else chosen
    return torch.channels_last if channels_last else torch.contiguous_format


def _model_option(cfg: Config, name: str) -> str:
    return Component(MODELS, cfg.MODEL).entry.options[name]


def _pixel_format(cfg: Config, source: str) -> PixelFormat:
    mean, std = tuple(cfg.MODEL.PIXEL_MEAN), tuple(cfg.MODEL.PIXEL_STD)
    if len(mean) != len(std) or not std:
        raise UserError(f"{cfg.MODEL.where('PIXEL_MEAN')} and MODEL.PIXEL_STD need one value each for every channel.")
    if max(std) < 1 and max(mean) <= 1:
        raise UserError(
            f"{cfg.MODEL.where('PIXEL_STD')} is {list(std)}, but pixels run from 0 to 255. "
            "Multiply it and MODEL.PIXEL_MEAN by 255."
        )
    return PixelFormat(mean, std, memory_format(cfg), source)


def _workers(cfg: Config, dataset: Dataset, transforms: Sequence[Config]) -> Workers:
    raise_open_file_limit()
    built = [Component(TRANSFORMS, choice).build(input_size=list(cfg.INPUT.SIZE)) for choice in transforms]
    count = cfg.DATALOADER.NUM_WORKERS
    if count is None:
        cores = cores_per_process(placement().local_world_size)
        # On a CPU the model needs the cores, and is far slower than decoding.
        count = cores // 8 if choose_device(cfg).type == "cpu" else cores - 1
        count = min(max(count, 1), _MAX_DEFAULT_WORKERS)
    return Workers(BatchMaker(dataset, built, model_task(cfg), len(cfg.MODEL.PIXEL_MEAN)), count)
