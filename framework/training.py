"""Putting a run together from a config."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from framework.checkpoint.checkpointer import Checkpointer
from framework.checkpoint.config_diff import continue_config, is_over
from framework.checkpoint.lock import lock_run_folders
from framework.checkpoint.resume import first_world_size, saved_record
from framework.config.derived import global_batch_size, output_dir, run_length
from framework.config.node import Config, get_cfg, stored_cfg
from framework.config.opt_level import describe_opt_level
from framework.data.build import log_transform_ends, make_training_loader
from framework.data.datasets.joined import Dataset
from framework.data.loader.loaders import TrainingLoader
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.distributed.device import set_current_device
from framework.distributed.environment import placement
from framework.distributed.platforms.torchrun import elastic_advice
from framework.distributed.process_group import process_group
from framework.engine.hook import Hook, priority_value
from framework.engine.runner import Runner
from framework.engine.train_step import build_step
from framework.errors import naming_a_full_disk
from framework.evaluation.summary import Results
from framework.modeling.build import build_blank_model, load_starting_model, settle_task_keys
from framework.modeling.class_counts import fill_class_counts
from framework.modeling.parallelize import prepare_model
from framework.modeling.reach import SAMPLES_AT_START, check_reach
from framework.registry import HOOK_LISTS
from framework.registry.component import Component
from framework.registry.recorded_config import dropped_arguments
from framework.resolve import resolve_config
from framework.run import Run
from framework.runtime import log
from framework.runtime.environment import describe_environment
from framework.runtime.log import logger
from framework.runtime.memory import tune_malloc
from framework.runtime.seeding import reseed
from framework.solver.build import make_lr_scheduler, make_optimizer
from framework.solver.cudnn import configure_kernels
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.starting import StartingWeights


def train(cfg: Config) -> Results:
    """Trains, or continues the run in OUTPUT_DIR, and returns the last evaluation's results.

    Under torchrun, every process calls this. `cfg` itself is left unchanged.
    """
    with _set_up_run(cfg) as (run, device):
        # In a function of its own, so that the model is garbage when the block ends and collects it.
        return _assemble_and_train(run, device)


def _assemble_and_train(run: Run, device: torch.device) -> Results:
    cfg, loader = run.cfg, make_loader(run)
    hooks = make_hooks(run, loader.dataset)
    model = make_model(run)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer, loader.iters_per_epoch)
    runner = Runner(model, build_step(cfg, loader.classes, device), cfg, device, optimizer, scheduler)
    for hook in hooks:
        runner.register_hook(hook, hook.priority)
    _log_plan(cfg, loader, runner.precision.name)
    with configure_kernels(cfg, device):  # again, since the task's open keys may have made its shapes steady
        runner.train(Prefetcher(loader, device), loader.iters_per_epoch)
    return runner.results


def make_loader(run: Run) -> TrainingLoader:
    """Returns the training loader. What it finds for open keys, such as the pixels' range, goes into the config."""
    cfg, dataset = run.cfg, run.dataset
    if not run.saved:
        adopt_pixel_statistics(cfg, run.starting)
    settle_task_keys(cfg, dataset.task)
    loader = make_training_loader(cfg, dataset)
    before = stored_cfg(run.saved.config) if run.saved else cfg
    log_transform_ends(cfg, *(run_length(each, loader.iters_per_epoch) for each in (cfg, before)))
    return loader


def make_model(run: Run) -> nn.Module:
    """Returns the model on its device: with its starting weights and a fitted head, or blank for a checkpoint."""
    cfg, vocabulary = run.cfg, run.dataset.vocabulary
    if run.saved:
        return fill_class_counts(build_blank_model(cfg, vocabulary, run.saved.architecture), lambda: run.dataset)
    starting, run.starting = run.starting, StartingWeights(cfg)  # so that the run does not hold the files' tensors
    model = fill_class_counts(load_starting_model(cfg, vocabulary, starting), lambda: run.dataset)
    if comm.rank() == 0:
        most = min(SAMPLES_AT_START, cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH or SAMPLES_AT_START)
        for text, is_grave in check_reach(cfg, run.dataset, lambda: model, most).items():
            logger.log(logging.WARNING if is_grave else logging.INFO, text)
    if hasattr(model, "fit_head"):
        from framework.modeling.head_fitting import fit_head, labels_to_fit

        if labels := labels_to_fit(model, vocabulary.classes, starting.model):
            fit_head(cfg, model, run.dataset, labels)
    return prepare_model(cfg, model)


def make_hooks(run: Run, dataset: Dataset | None) -> list[Hook]:
    """Returns the hooks in the order in which they run. Data that is not the saved run's is refused here."""
    record, validator = run.prepare_hooks(dataset)
    supplied = {
        "output_dir": output_dir(run.cfg),
        "classes": record.vocabulary.classes,
        "checkpointer": Checkpointer(record),
        "validator": validator,
        "start_time": run.start_time,
    }
    defaults, added = ([Component(registry, each) for each in run.cfg[key]] for key, registry in HOOK_LISTS.items())
    # A default hook that HOOKS lists too runs once, as it is given there.
    defaults = [each for each in defaults if not any(each.entry is other.entry for other in added)]
    hooks = []
    for component in (*defaults, *added):
        options, priority = component.entry.options, component.choice.PRIORITY
        if validator or not options["needs_test_set"]:
            hooks.append(hook := component.build(run.cfg, **supplied))
            hook.priority = priority_value(getattr(hook, "priority", "NORMAL") if priority is None else priority)
            hook.affects_training = options["affects_training"]
    if validator:
        run.settle_best_mode(record, validator)  # not sooner, since a hook may declare further results
    return sorted(hooks, key=lambda hook: hook.priority)


@contextmanager
def _set_up_run(cfg: Config) -> Iterator[tuple[Run, torch.device]]:
    """Sets up the process, locks the run's folders and opens its log."""
    with start_process(cfg) as (given, device), lock_run_folders(given):
        saved = saved_record(given)
        first_size = first_world_size(given, saved)
        cfg = continue_config(given, saved, first_size)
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
            yield Run(cfg, saved, first_size), device


def _log_plan(cfg: Config, loader: TrainingLoader, precision: str) -> None:
    logger.info(
        f"{len(loader.dataset):,} images of {len(loader.classes)} classes, in batches of {cfg.SOLVER.IMS_PER_BATCH}: "
        f"{loader.iters_per_epoch:,} steps an epoch, {run_length(cfg, loader.iters_per_epoch):,} in all. "
        f"Precision {precision}; workers a process: {loader.num_workers}."
    )
    for name, stream in loader.dataset.streams.items():
        images = global_batch_size(cfg, comm.world_size(), cfg.DATASETS.STREAMS[name])
        logger.info(f"The stream {name!r} has {len(stream):,} images, in batches of {images}.")
    if cfg.SOLVER.LOSS_SCALE != "dynamic" and precision != "fp16":
        logger.warning("SOLVER.LOSS_SCALE is not used: only fp16 scales the loss.")
    if cfg.SOLVER.MAX_ITER and get_cfg().SOLVER.MAX_EPOCHS != cfg.SOLVER.MAX_EPOCHS:
        logger.info("SOLVER.MAX_ITER decides the length. To count in SOLVER.MAX_EPOCHS, set it to 0.")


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
    """Logs the versions and the device, and what the config has dropped or implied."""
    if comm.rank() == 0:
        logger.info(describe_environment(device, comm.world_size()))
    for line in dropped_arguments(cfg):
        logger.warning(line)
    if cfg.OPT_LEVEL:
        logger.log(logging.WARNING if cfg.OPT_LEVEL == "O3" else logging.INFO, describe_opt_level(cfg))
