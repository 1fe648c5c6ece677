"""Finding where a dataset's files are."""

import os
from collections.abc import Iterable
from inspect import Parameter
from pathlib import Path

from framework.config.node import Config
from framework.config.values import convert
from framework.registry import DATASETS
from framework.registry.component import Component

DATASETS_VARIABLE = "VISIONRIG_DATASETS"


def datasets_folder() -> Path:
    return convert(os.environ.get(DATASETS_VARIABLE) or "datasets", Path)


def datasets_in(choices: Iterable[Config]) -> list[Component]:
    """Returns the datasets of a config's list, each followed by those that are nested in it."""
    components = (each for choice in choices for each in Component(DATASETS, choice).walk())
    return [each for each in components if each.registry is DATASETS]


def default_root(dataset: Component) -> Path:
    return datasets_folder() / (dataset.entry.options["folder"] or dataset.entry.name)


def dataset_root(cfg: Config, dataset: Component) -> Path | None:
    """Returns the `root` that the framework supplies, or None where the dataset takes none or keeps its own."""
    if not dataset.takes("root"):
        return None
    if cfg.DATASETS.ROOT:
        return convert(cfg.DATASETS.ROOT, Path)
    has_default = dataset.signature.parameters["root"].default not in (Parameter.empty, None)
    return None if has_default or "root" in dataset.args else default_root(dataset)


def location_of(cfg: Config, dataset: Component) -> str:
    """Returns a text that is the same for two datasets that read the same data."""
    own = dataset.args.get("annotations") or dataset_root(cfg, dataset) or dataset.args.get("root")
    return str(own or f"the dataset {dataset.entry.name}")


def uses_root(dataset: Component) -> bool:
    """Tells whether it reads `root`. It does not if its ARGS have the one that its `replaces_root` option names."""
    return not dataset.args.get(dataset.entry.options["replaces_root"])


def path_arguments(dataset: Component) -> list[str]:
    """Returns the names of those of its ARGS that say where its files are."""
    return [name for name, value in dataset.args.items() if name == "root" or isinstance(value, Path)]


def is_nowhere(cfg: Config, dataset: Component) -> bool:
    """Tells whether the config gives no location for it, and its default folder does not exist."""
    root = dataset_root(cfg, dataset)
    return root is not None and not (cfg.DATASETS.ROOT or path_arguments(dataset) or os.path.lexists(root))
