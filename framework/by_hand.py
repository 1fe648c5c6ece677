"""The public functions from which a script puts a run together. Each looks up what it needs of the run by itself."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from torch import nn

from framework.checkpoint.config_diff import continue_config
from framework.checkpoint.lock import is_under_way
from framework.checkpoint.resume import record_in, saved_record
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import checkpoint_dir, output_dir
from framework.config.node import Config
from framework.config.open_keys import keep_as_saved
from framework.config.plugins import import_plugins
from framework.data.datasets.build import build_training_set
from framework.data.datasets.joined import Dataset
from framework.data.images.pixel_range import settle_bands
from framework.data.loader.loaders import TrainingLoader
from framework.distributed import comm
from framework.distributed.device import set_current_device
from framework.engine.hook import Hook
from framework.errors import UserError
from framework.modeling.build import load_starting_model, needs_training_set
from framework.modeling.class_counts import fill_class_counts
from framework.modeling.head_fitting import fit_head, labels_to_fit
from framework.modeling.parallelize import prepare_model
from framework.registry.recorded_config import list_used_keys
from framework.resolve import resolve_config
from framework.run import Run
from framework.tasks.vocabulary import Vocabulary
from framework.training import make_hooks, make_loader
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.starting import StartingWeights


def make_data_loader(cfg: Config) -> TrainingLoader:
    """Returns the loader of DATASETS.TRAIN. Its workers start with the first batch.

    Its hold-out is that of the run in OUTPUT_DIR, or else of MODEL.WEIGHTS. The pixel statistics and the range that
    it finds are written into `cfg`, so that the weights are stored with them.
    """
    return make_loader(_look_up_run(cfg))


def build_model(cfg: Config, classes: Sequence[str] | None = None) -> nn.Module:
    """Returns the model to train, on its device, with MODEL.WEIGHTS or else the backbone's weights.

    It reads the training set if the model needs its keypoints, or its classes and these are not given. A new run's
    model also fits its head to that set, if it has `fit_head` and its starting weights lack some of the classes.
    """
    import_plugins(cfg.PLUGINS)
    set_current_device(cfg)
    found = Vocabulary()
    if needs_training_set(cfg, classes is not None):
        found = (dataset := build_training_set(cfg)).vocabulary
        if cfg.INPUT.BAND_RANGES is None:  # the loader has not been made yet
            settle_bands(cfg, dataset.indexes)
    vocabulary, starting = replace(found, classes=list(classes or found.classes)), StartingWeights(cfg)
    find_run = cache(lambda: _look_up_run(cfg, starting))
    model = fill_class_counts(load_starting_model(cfg, vocabulary, starting), lambda: find_run().dataset)
    labels = labels_to_fit(model, vocabulary.classes, starting.model)
    # A model that is built during a run is a hook's, which has to be the same at every start.
    if labels and cfg.DATASETS.TRAIN and not is_under_way(cfg):
        run = find_run()
        if not run.saved and run.dataset.classes == vocabulary.classes:
            adopt_pixel_statistics(cfg, starting)
            fit_head(cfg, model, run.dataset, labels)
    return prepare_model(cfg, model)


def build_hooks(cfg: Config, dataset: Dataset | None = None) -> list[Hook]:
    """Returns the hooks of DEFAULT_HOOKS and HOOKS, in the order in which they run, each with its `priority`.

    `dataset` is the training loader's, and saves reading DATASETS.TRAIN again. A config that may not continue the run
    in its OUTPUT_DIR is refused here.
    """
    return make_hooks(_claim_run(cfg), dataset)


def _look_up_run(cfg: Config, starting: StartingWeights | None = None) -> Run:
    """Returns the run for a loader that is made by hand. Unless it has a remote store, no file is written."""
    import_plugins(cfg.PLUGINS)
    set_current_device(cfg)
    if cfg.CHECKPOINT.REMOTE and not is_under_way(cfg):
        saved = saved_record(resolve_config(cfg))
    else:
        store = CheckpointStore(checkpoint_dir(cfg))
        saved = comm.run_on_rank0(lambda: record_in(store.load_newest(only_header=True)))
    if saved:
        list_used_keys(cfg)  # so that the plugins' open keys are among them
        keep_as_saved(cfg, saved.config)
    return Run(cfg, saved, comm.world_size(), starting)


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
