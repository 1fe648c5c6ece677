"""Putting a run together from a config."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from framework.checkpoint.checkpointer import Checkpointer
from framework.checkpoint.config_diff import continue_config, is_over
from framework.checkpoint.lock import lock_run_folders
from framework.checkpoint.resume import first_world_size, record_in, saved_record
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import checkpoint_dir, global_batch_size, output_dir, run_length
from framework.config.node import Config, get_cfg, stored_cfg
from framework.config.open_keys import keep_as_saved
from framework.config.opt_level import describe_opt_level
from framework.data.build import log_transform_ends, make_training_loader
from framework.data.datasets.build import build_training_set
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
from framework.errors import UserError, naming_a_full_disk
from framework.evaluation.summary import Results
from framework.modeling.build import build_blank_model, load_starting_model, needs_training_set
from framework.modeling.class_counts import fill_class_counts
from framework.modeling.head_fitting import fit_head, labels_to_fit
from framework.modeling.parallelize import prepare_model
from framework.registry import HOOK_LISTS
from framework.registry.component import Component
from framework.registry.plugins import import_plugins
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
from framework.tasks.vocabulary import Vocabulary
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.weight_file import read_weights


def train(cfg: Config) -> Results:
    """Trains, or continues the run in OUTPUT_DIR, and returns the last evaluation's results.

    Under torchrun, every process calls this. `cfg` itself is left unchanged.
    """
    with _set_up_run(cfg) as (cfg, device):
        # In a function of its own, so that the model is garbage when the block ends and collects it.
        return _assemble_and_run(cfg, device)


def _assemble_and_run(cfg: Config, device: torch.device) -> Results:
    loader = make_data_loader(cfg)
    hooks = build_hooks(cfg, loader.dataset)
    model = build_model(cfg, loader.classes)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer, loader.iters_per_epoch)
    runner = Runner(model, build_step(cfg, loader.classes, device), cfg, device, optimizer, scheduler)
    for hook in hooks:
        runner.register_hook(hook, hook.priority)
    _log_plan(cfg, loader, runner.precision.name)
    runner.run(Prefetcher(loader, device), loader.iters_per_epoch)
    return runner.results


def make_data_loader(cfg: Config) -> TrainingLoader:
    """Returns the loader of DATASETS.TRAIN. Its workers start with the first batch.

    Its hold-out is that of the run in OUTPUT_DIR, or else of MODEL.WEIGHTS. The pixel statistics and the range that
    it finds are written into `cfg`, so that the weights are stored with them.
    """
    run = cfg.attached_run or _look_up_run(cfg)
    dataset = run.dataset
    if not run.saved:
        adopt_pixel_statistics(cfg, run.weights)
    loader = make_training_loader(cfg, dataset)
    before = stored_cfg(run.saved.config) if run.saved else cfg
    log_transform_ends(cfg, *(run_length(each, loader.iters_per_epoch) for each in (cfg, before)))
    return loader


def build_model(cfg: Config, classes: Sequence[str] | None = None) -> nn.Module:
    """Returns the model to train, on its device, with MODEL.WEIGHTS or else the backbone's weights.

    It reads the training set if the model needs its keypoints, or its classes and these are not given. A new run's
    model also fits its head to that set, if it has `fit_head` and its starting weights lack some of the classes.
    """
    if (run := cfg.attached_run) and not run.has_model:
        weights, vocabulary = run.weights, run.dataset.vocabulary
        run.weights, run.has_model = None, True  # frees the file's tensors
        if run.saved:
            return fill_class_counts(build_blank_model(cfg, vocabulary, run.saved.architecture), lambda: run.dataset)
        model = fill_class_counts(load_starting_model(cfg, vocabulary, weights), lambda: run.dataset)
        if labels := labels_to_fit(model, vocabulary.classes, weights):
            fit_head(cfg, model, run.dataset, labels)
        return prepare_model(cfg, model)
    import_plugins(cfg.PLUGINS)
    set_current_device(cfg)
    found = build_training_set(cfg).vocabulary if needs_training_set(cfg, classes is not None) else Vocabulary()
    vocabulary = replace(found, classes=list(classes or found.classes))
    weights = read_weights(cfg.MODEL.WEIGHTS, "MODEL.WEIGHTS") if cfg.MODEL.WEIGHTS else None
    model = fill_class_counts(load_starting_model(cfg, vocabulary, weights), lambda: (run or _look_up_run(cfg)).dataset)
    if not run and cfg.DATASETS.TRAIN and (labels := labels_to_fit(model, vocabulary.classes, weights)):
        _fit_head_by_hand(cfg, model, vocabulary, labels)
    return prepare_model(cfg, model)


def _fit_head_by_hand(cfg: Config, model: nn.Module, vocabulary: Vocabulary, labels: list[int]) -> None:
    """Fits the head as `train` would, unless a checkpoint will fill the model, or its classes are not the data's."""
    run = _look_up_run(cfg)
    if not run.saved and run.dataset.classes == vocabulary.classes:
        adopt_pixel_statistics(cfg, run.weights)
        fit_head(cfg, model, run.dataset, labels)


def build_hooks(cfg: Config, dataset: Dataset | None = None) -> list[Hook]:
    """Returns the hooks of DEFAULT_HOOKS and HOOKS, in the order in which they run, each with its `priority`.

    `dataset` is the training loader's, and saves reading DATASETS.TRAIN again. A config that may not continue the run
    in its OUTPUT_DIR is refused here.
    """
    run = cfg.attached_run or _claim_run(cfg)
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
def _set_up_run(cfg: Config) -> Iterator[tuple[Config, torch.device]]:
    """Sets up the process, locks the run's folders and opens its log. Yields a config with the `Run` attached."""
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
            cfg.attach_run(Run(cfg, saved, first_size))
            try:
                yield cfg, device
            finally:
                cfg.attach_run(None)


def _look_up_run(cfg: Config) -> Run:
    """Returns the run for a loader that is made by hand. Unless it has a remote store, no file is written."""
    import_plugins(cfg.PLUGINS)
    set_current_device(cfg)
    if cfg.CHECKPOINT.REMOTE:
        saved = saved_record(resolve_config(cfg))
    else:
        store = CheckpointStore(checkpoint_dir(cfg))
        saved = comm.run_on_rank0(lambda: record_in(store.load_newest(only_header=True)))
    if saved:
        keep_as_saved(cfg, saved.config)
    return Run(cfg, saved, comm.world_size())


def _claim_run(cfg: Config) -> Run:
    """Returns the run for hooks that are built by hand, once its folder is claimed and its config checked."""
    cfg, folder = resolve_config(cfg), output_dir(cfg)
    set_current_device(cfg)
    saved = saved_record(cfg)
    first_size = saved.first_world_size if saved else comm.world_size()
    if cfg.SOLVER.SCALE_WITH_WORLD_SIZE != "none" and first_size != comm.world_size():
        # The loader and the optimizer have been made for the present number already.
        raise UserError(
            f"The run in {folder} was scaled for {first_size} processes. "
            f"To resume it on {comm.world_size()}, use {folder / 'config.yaml'} as the config."
        )
    return Run(continue_config(cfg, saved, first_size), saved, first_size)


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
