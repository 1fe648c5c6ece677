"""Where a dataset's files are looked for."""

import os
from inspect import Parameter
from pathlib import Path

from framework.config.node import Config
from framework.config.values import convert
from framework.registry.component import Component

DATASETS_VARIABLE = "VISIONRIG_DATASETS"


def datasets_folder() -> Path:
    return convert(os.environ.get(DATASETS_VARIABLE) or "datasets", Path)


def default_root(dataset: Component) -> Path:
    return datasets_folder() / (dataset.entry.options["folder"] or dataset.entry.name)


def dataset_root(cfg: Config, dataset: Component) -> Path | None:
    """The `root` that the builder supplies, or None where the dataset takes none or has its own."""
    if not dataset.takes("root"):
        return None
    if cfg.DATASETS.ROOT:
        return convert(cfg.DATASETS.ROOT, Path)
    has_default = dataset.signature.parameters["root"].default not in (Parameter.empty, None)
    return None if has_default or "root" in dataset.args else default_root(dataset)


def uses_root(dataset: Component) -> bool:
    """Not if its `ARGS` have the one that, by its registration, says all that `root` would."""
    return not dataset.args.get(dataset.entry.options["_replaces_root"])


def path_arguments(dataset: Component) -> list[str]:
    """Those of its `ARGS` that say where its files are."""
    return [name for name, value in dataset.args.items() if name == "root" or isinstance(value, Path)]


def is_nowhere(cfg: Config, dataset: Component) -> bool:
    """Whether the config gives no location for it, and its default folder does not exist."""
    root = dataset_root(cfg, dataset)
    return root is not None and not (cfg.DATASETS.ROOT or path_arguments(dataset) or os.path.lexists(root))
