"""Putting a run together from a config."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from framework.checkpoint.config_diff import continued_config, is_over
from framework.checkpoint.lock import lock_run_folders
from framework.checkpoint.record import RunRecord
from framework.checkpoint.resume import first_world_size, record_in, saved_record
from framework.checkpoint.splits import earlier_split
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import checkpoint_dir, output_dir, run_length
from framework.config.node import Config, get_cfg
from framework.config.open_keys import keep_as_saved
from framework.config.opt_level import describe_opt_level
from framework.data.build import make_training_loader
from framework.data.datasets.build import build_training_set
from framework.data.loader.loaders import TrainingLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.distributed.device import set_current_device
from framework.distributed.environment import placement
from framework.distributed.platforms.torchrun import elastic_advice
from framework.distributed.process_group import process_group
from framework.engine.runner import Runner
from framework.engine.train_step import build_step
from framework.errors import naming_a_full_disk
from framework.evaluation.summary import Results
from framework.hooks.build import hooks_of_run
from framework.modeling.build import build_blank_model, build_starting_model
from framework.registry.plugins import import_plugins
from framework.registry.recorded_config import dropped_arguments
from framework.resolve import resolve_config
from framework.runtime import log
from framework.runtime.environment import describe_environment
from framework.runtime.log import logger
from framework.runtime.memory import tune_malloc
from framework.runtime.seeding import reseed
from framework.solver.build import make_lr_scheduler, make_optimizer
from framework.solver.cudnn import configure_kernels
from framework.weights.pixel_statistics import adopt_pixel_statistics


def train(cfg: Config) -> Results:
    """Trains, or continues the run in OUTPUT_DIR, and returns the last evaluation's results.

    Under torchrun, every process calls this. `cfg` itself is left unchanged.
    """
    with start_process(cfg) as (given, device), lock_run_folders(given):
        saved = saved_record(given)
        first_size = first_world_size(given, saved)
        cfg = continued_config(given, saved, first_size)
        with nullcontext() if is_over(saved, cfg) else log.to_file(output_dir(cfg), comm.rank()):
            log_setting(cfg, device)
            if advice := elastic_advice():
                logger.warning(advice)
            if given.SOLVER.SCALE_WITH_WORLD_SIZE != "none":
                logger.info(
                    f"SOLVER.SCALE_WITH_WORLD_SIZE is {given.SOLVER.SCALE_WITH_WORLD_SIZE}: the batch of "
                    f"{given.SOLVER.IMS_PER_BATCH} is per process. The global batch is {cfg.SOLVER.IMS_PER_BATCH}, "
                    f"and the learning rate {cfg.SOLVER.BASE_LR:g}."
                )
            return _train(cfg, device, saved, first_size)


def _train(cfg: Config, device: torch.device, saved: RunRecord | None, first_size: int) -> Results:
    began = time.perf_counter()
    loader = _loader(cfg, saved)
    hooks = hooks_of_run(cfg, loader.dataset, saved, first_size, began)
    vocabulary = loader.dataset.vocabulary
    model = build_blank_model(cfg, vocabulary) if saved else build_starting_model(cfg, vocabulary)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer, loader.iters_per_epoch)
    step = build_step(cfg, loader.classes, device)
    runner = Runner(model, step, cfg, device, optimizer, scheduler)
    for hook in hooks:
        runner.register_hook(hook, hook.priority)
    logger.info(
        f"{len(loader.dataset):,} images of {len(loader.classes)} classes, in batches of {cfg.SOLVER.IMS_PER_BATCH}: "
        f"{loader.iters_per_epoch:,} steps an epoch, {run_length(cfg, loader.iters_per_epoch):,} in all. "
        f"Precision {runner.precision.name}; workers a process: {loader.num_workers}."
    )
    if cfg.SOLVER.LOSS_SCALE != "dynamic" and runner.precision.name != "fp16":
        logger.warning("SOLVER.LOSS_SCALE is not used: only fp16 scales the loss.")
    if cfg.SOLVER.MAX_ITER and get_cfg().SOLVER.MAX_EPOCHS != cfg.SOLVER.MAX_EPOCHS:
        logger.info("SOLVER.MAX_ITER decides the length. To count in SOLVER.MAX_EPOCHS, set it to 0.")
    runner.run(Prefetcher(loader, device), loader.iters_per_epoch)
    return runner.results


def make_data_loader(cfg: Config) -> TrainingLoader:
    """Returns the loader of DATASETS.TRAIN. Its workers start with the first batch.

    Its hold-out is that of the run in OUTPUT_DIR, or else of MODEL.WEIGHTS. The pixel statistics and the range that
    it finds are written into `cfg`, so that the weights are stored with them.
    """
    import_plugins(cfg.PLUGINS)
    set_current_device(cfg)
    store = CheckpointStore(checkpoint_dir(cfg))
    if cfg.CHECKPOINT.REMOTE:
        saved = saved_record(resolve_config(cfg))
    else:
        saved = comm.run_on_rank0(lambda: record_in(store.load_newest(only_header=True)))
    if saved:
        keep_as_saved(cfg, saved.config)
    return _loader(cfg, saved)


def _loader(cfg: Config, saved: RunRecord | None) -> TrainingLoader:
    dataset = build_training_set(cfg, earlier_split(cfg, saved))
    if not saved:
        adopt_pixel_statistics(cfg)
    return make_training_loader(cfg, dataset)


@contextmanager
def start_process(cfg: Config) -> Iterator[tuple[Config, torch.device]]:
    """Sets this process up, and yields the resolved config and its device."""
    with log.to_console(comm.rank() or placement().rank):
        cfg = resolve_config(cfg)
        device = set_current_device(cfg)
        reseed(cfg.SEED, "start")
        if device.type == "cpu":
            tune_malloc()
        with naming_a_full_disk(output_dir(cfg)), configure_kernels(cfg, device), process_group(cfg, device):
            yield cfg, device
    # A model's cycles, such as FSDP's and those of a plugin's hooks, would hold its memory into the caller's next run.
    gc.collect()


def log_setting(cfg: Config, device: torch.device) -> None:
    if comm.rank() == 0:
        logger.info(describe_environment(device, comm.world_size()))
    for line in dropped_arguments(cfg):
        logger.warning(line)
    if cfg.OPT_LEVEL:
        logger.log(logging.WARNING if cfg.OPT_LEVEL == "O3" else logging.INFO, describe_opt_level(cfg))
