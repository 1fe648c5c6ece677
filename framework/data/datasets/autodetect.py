"""`--data` in another layout than the recipe's own dataset reads."""

from pathlib import Path

from framework.annotations.layouts import NoLayout, recognise
from framework.annotations.splits import role_of
from framework.config.node import Config
from framework.registry import DATASETS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.tasks.build import task_of

# What gives away the datasets that have files of their own kind.
_MARKS = {
    "coco_first_label": ("annotations/instances_*.json",),
    "mnist": ("*-ubyte*", "raw/*-ubyte*", "MNIST/raw/*-ubyte*"),
    "cifar10": ("*_batch*", "cifar-10-batches-py"),
}


def fit_datasets_to(cfg: Config, root: Path) -> None:
    """Puts the built-in dataset that can read `root` in place of one that cannot."""
    choices = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    names = {choice.NAME for choice in choices}
    if len(names) != 1 or any(map(_has_own_arguments, choices)):
        return
    (own,) = names
    if own == "shapes":
        fitting = "detection" if task_of(cfg).detects else _fitting(cfg, root, "classification")
    elif own not in (*_MARKS, "classification") or (fitting := _fitting(cfg, root, own)) == own:
        return
    logger.info(f"{root} is read by the dataset {fitting!r}, in place of the config's {own!r}.")
    for choice in choices:
        role = role_of(str(choice.ARGS.get("split", "train")))
        split = "train" if role == "train" else "val" if fitting in ("classification", "detection") else "test"
        choice.merge_from_other_cfg({"NAME": fitting, "ARGS": {"split": split}})


def _has_own_arguments(choice: Config) -> bool:
    """Tells whether any but `split` is not at its default."""
    defaults = Component(DATASETS, choice).signature.defaults()
    return any(name != "split" and defaults.get(name, ...) != value for name, value in choice.ARGS.items())


def _fitting(cfg: Config, root: Path, own: str) -> str:
    def is_marked(name: str) -> bool:
        marked = (path for mark in _MARKS.get(name, ()) for path in root.glob(mark))
        return root.is_dir() and any(path.is_file() or "_batch" not in path.name for path in marked)

    if marked := next(filter(is_marked, (own, "mnist", "cifar10")), None):
        return marked
    try:
        return (
            own
            if own == "classification" or recognise(root, None, cfg.DATASETS.FORMAT).has_objects
            else "classification"
        )
    except NoLayout:
        return own
