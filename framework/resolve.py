"""Checking a config against the registries, before any data is read."""

import os
from pathlib import Path

from framework.config.derived import output_dir, training_datasets, training_transforms
from framework.config.node import Config
from framework.config.open_keys import FOUND
from framework.config.opt_level import precision_name
from framework.config.plugins import import_plugins
from framework.config.sources import locate_plugin
from framework.config.values import convert, plain
from framework.credentials.masking import has_credentials, is_masked, note_secrets
from framework.data.datasets.autodetect import fit_datasets_to
from framework.data.datasets.location import dataset_root, datasets_in, is_nowhere, path_arguments, uses_root
from framework.engine.hook import priority_value
from framework.errors import UserError, some_of
from framework.modeling.cpu_kernels import default_cpu_kernels
from framework.registry import TRANSFORMS
from framework.registry.component import Component
from framework.registry.recorded_config import choices_of, declared_secrets, list_used_keys
from framework.runtime.log import logger
from framework.weights.sources import is_local


def resolve_config(cfg: Config) -> Config:
    """Imports the plugins, and returns a frozen copy with every NAME and ARGS checked, and with absolute paths."""
    cfg = cfg.thawed()
    cfg.PLUGINS = [locate_plugin(str(plugin)) for plugin in cfg.PLUGINS]
    import_plugins(cfg.PLUGINS)
    list_used_keys(cfg)
    note_secrets(cfg.to_dict(), declared_secrets(cfg))
    _check_holdout(cfg.DATASETS)
    if cfg.DATASETS.ROOT and (root := convert(cfg.DATASETS.ROOT, Path)).exists():
        _check_components(cfg)  # a mistake in the config comes before any look at the data
        fit_datasets_to(cfg, root)
    _check_components(cfg)
    _test_at_training_scale(cfg)
    precision_name(cfg)
    if cfg.MODEL.CPU_KERNELS is None:
        cfg.MODEL.settle("CPU_KERNELS", default_cpu_kernels(), FOUND)
    _locate_data(cfg)
    cfg.OUTPUT_DIR = os.path.abspath(output_dir(cfg))
    _locate_outputs(cfg.CHECKPOINT)
    for section in (cfg.MODEL, cfg.MODEL.BACKBONE):
        if section.WEIGHTS and is_local(section.WEIGHTS) and not is_masked(section.WEIGHTS):
            section.rewrite("WEIGHTS", os.path.abspath(os.path.expanduser(section.WEIGHTS)))
    cfg.freeze()
    return cfg


def _test_at_training_scale(cfg: Config) -> None:
    """Puts a training transform that `sets_scale` in place of the test transforms that change an image's size."""

    def having(choices: list[Config], option: str, value: object) -> list[Config]:
        return [choice for choice in choices if TRANSFORMS.entry(choice.NAME).options[option] == value]

    training, testing = cfg.INPUT.TRAIN_TRANSFORMS, cfg.INPUT.TEST_TRANSFORMS
    if (scaling := having(training, "sets_scale", True)) and not having(testing, "sets_scale", True):
        kept = [*scaling, *having(testing, "output_size", "same")]
        cfg.INPUT.rewrite("TEST_TRANSFORMS", [{"NAME": choice.NAME, "ARGS": plain(choice.ARGS)} for choice in kept])
        names = ", ".join(choice.NAME for choice in kept)
        logger.info(f"Evaluation and `predict` work at the scale of training, so INPUT.TEST_TRANSFORMS are: {names}.")


def _check_holdout(section: Config) -> None:
    if section.HOLDOUT >= 1:
        raise UserError(f"{section.where('HOLDOUT')} is a share of the images, from 0 to under 1, such as 0.2.")
    if section.FOLDS == 1:
        raise UserError(f"{section.where('FOLDS')} is 1, but cross-validation needs at least 2 folds. 0 turns it off.")
    if not section.FOLDS and section.is_typed("FOLDS"):  # as on top of a fold's config.yaml
        section.FOLD = 0
    if max(section.FOLDS, 1) <= section.FOLD:
        raise UserError(
            f"{section.where('FOLD')} is {section.FOLD}, but DATASETS.FOLDS is {section.FOLDS}. Folds count from 0."
        )


def _locate_outputs(section: Config) -> None:
    for key in ("DIR", "MODEL_FILE"):
        section[key] = section[key] and os.path.abspath(os.path.expanduser(section[key]))
    if has_credentials(section.REMOTE):
        raise UserError(
            f"{section.where('REMOTE')} has a password or a query in its URL, which would be saved with the run. Give "
            "credentials through the environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or fsspec's config."
        )
    if section.REMOTE and is_local(section.REMOTE):
        section.REMOTE = os.path.abspath(os.path.expanduser(section.REMOTE))
    section.REMOTE = section.REMOTE.rstrip("/")
    if section.MODEL_FILE:
        # Checked now, so that the run does not fail at its very end.
        file = Path(section.MODEL_FILE)
        folder = next(parent for parent in file.parents if parent.exists())
        if file.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"CHECKPOINT.MODEL_FILE: {file} is a folder, or cannot be written to. Name a file.")


def _check_components(cfg: Config) -> None:
    for registry, choice in choices_of(cfg):
        choice.rewrite("ARGS", plain(Component(registry, choice).args))
    for choice in training_transforms(cfg):
        if (choice.UNTIL or 0) > 1:
            raise UserError(f"{choice.where('UNTIL')} is a fraction of the run, from 0 to 1, such as 0.9.")
    for hook in (*cfg.DEFAULT_HOOKS, *cfg.HOOKS):
        try:
            priority_value(hook.PRIORITY or 0)
        except UserError as error:
            raise UserError(f"{hook.where('PRIORITY')}: {error}") from None


def _locate_data(cfg: Config) -> None:
    # A dataset that wraps others has their locations.
    training, testing = (
        [each for each in datasets_in(choices) if each.takes("root") or not each.nested]
        for choices in (training_datasets(cfg), cfg.DATASETS.TEST)
    )
    roots = {root for dataset in training + testing if (root := dataset_root(cfg, dataset)) and uses_root(dataset)}
    if cfg.DATASETS.ROOT and not roots:
        raise UserError(
            "--data or DATASETS.ROOT is given, but no dataset of the config would use it: each has no `root` "
            "parameter, or names its own `annotations`."
        )
    own_roots = {str(dataset.args["root"]) for dataset in training + testing if "root" in dataset.args}
    if cfg.DATASETS.ROOT and len(own_roots) > 1:
        raise UserError(
            f"--data or DATASETS.ROOT would put one folder in place of {some_of(sorted(own_roots))}. "
            "Set each dataset's ARGS.root instead."
        )
    if cfg.DATASETS.ROOT and not min(roots).exists():
        raise UserError(f"The data folder {min(roots)} does not exist. Check --data or DATASETS.ROOT.")

    if training and all(map(path_arguments, training)) and testing and all(is_nowhere(cfg, each) for each in testing):
        logger.warning("Only the training data's location is given, so nothing is evaluated. --data gives the rest.")
        cfg.DATASETS.TEST = []
    elif len(roots) == 1 and min(roots).exists() and all(dataset_root(cfg, each) for each in training + testing):
        cfg.DATASETS.ROOT = min(roots)
