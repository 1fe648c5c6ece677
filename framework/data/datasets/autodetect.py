"""Choosing another dataset where `--data` is in a layout that the recipe's own does not read."""

from pathlib import Path

from framework.annotations.splits import role_of
from framework.config.node import Config
from framework.errors import UserError
from framework.registry import DATASETS, Entry
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.tasks.build import build_task


def fit_datasets_to(cfg: Config, root: Path) -> None:
    """Replaces the config's dataset, in place, with one that can read `root`.

    Only the task's own `dataset`, and one that is registered with `recognises`, may be replaced.
    """
    choices, general = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST], build_task(cfg).dataset
    if not general or len({choice.NAME for choice in choices}) != 1 or any(map(_has_own_arguments, choices)):
        return
    own = Component(DATASETS, choices[0])
    if own.entry.name != general and not own.entry.options["recognises"]:
        return
    if (fitting := _choose(own, general, root, cfg.DATASETS.FORMAT)) == own.entry.name:
        return
    logger.info(f"{root} is read by the dataset {fitting!r}, in place of the config's {own.entry.name!r}.")
    choices += [
        choice
        for stream in cfg.DATASETS.STREAMS.values()
        for choice in stream.DATASETS
        if own.entry.name == choice.NAME and not _has_own_arguments(choice)
    ]
    validation = DATASETS.entry(fitting).options["validation_split"]
    for choice in choices:
        split = "train" if role_of(str(choice.ARGS.get("split", "train"))) == "train" else validation
        choice.merge_from_other_cfg({"NAME": fitting, "ARGS": {"split": split}})


def _has_own_arguments(choice: Config) -> bool:
    """Tells whether any argument but `split` differs from its default."""
    defaults = Component(DATASETS, choice).signature.defaults()
    return any(name != "split" and defaults.get(name, ...) != value for name, value in choice.ARGS.items())


def _choose(own: Component, general: str, root: Path, layout: str) -> str:
    def fits(entry: Entry) -> bool:
        return bool(entry.options["recognises"] and entry.options["recognises"](root, layout))

    if fits(own.entry):  # first, since looking at the others imports them
        return own.entry.name
    # A built-in alternative lies in the package of the dataset that it replaces, so no other package is imported.
    package = DATASETS.prefer_built_in().entry(general).target.__module__.rpartition(".")[0]
    for entry in DATASETS.entries(under=package).values():
        if entry.options["alternative_to"] == general and fits(entry):
            return entry.name
    if own.entry.name == general or not own.takes("root"):
        return general
    from framework.annotations.layouts import NoLayout, recognise

    try:
        recognise(root, None, layout)
    except NoLayout:  # the config's dataset says best what is missing
        return own.entry.name
    except UserError:  # the general one reports it, unless a resumed run keeps one of several sources
        pass
    return general
