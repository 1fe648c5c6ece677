"""Building the config's datasets, and giving them one interface."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

from framework.components import Component
from framework.config.node import Config
from framework.data.location import dataset_root
from framework.errors import UserError, some_of
from framework.registry import DATASETS
from framework.seeding import keeping_random_state, reseed


class Dataset:
    """One or more registered datasets, end to end, with the same classes."""

    def __init__(self, parts: Sequence[tuple[str, Any]], classes: list[str]) -> None:
        self.classes = classes
        self._parts = parts
        self._starts = [0, *itertools.accumulate(len(part) for _, part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        _, part, position = self._find(index)
        return part[position]

    def describe(self, index: int) -> str:
        """For messages: the sample's file, where its dataset can tell."""
        name, part, position = self._find(index)
        if hasattr(part, "file_name"):
            return str(part.file_name(position))
        # torchvision's ImageFolder and its kin keep (path, label) pairs here.
        if hasattr(part, "imgs") and hasattr(part, "samples"):
            return str(part.samples[position][0])
        return f"sample {position} of the dataset {name!r}"

    @property
    def fingerprint(self) -> str:
        """Changes with the classes, a part's length, or the `fingerprint` that a part may have."""
        facts = [self.classes, *((len(part), getattr(part, "fingerprint", "")) for _, part in self._parts)]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def _find(self, index: int) -> tuple[str, Any, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return *self._parts[number], index - self._starts[number]


def build_training_set(cfg: Config) -> Dataset:
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Name a registered dataset; `visionrig list` shows them.")
    return build_dataset(cfg, cfg.DATASETS.TRAIN)


def build_dataset(cfg: Config, choices: Sequence[Config], classes: Sequence[str] | None = None) -> Dataset:
    """`classes` are the ones that the labels have to mean. By default they are the first dataset's."""
    parts = []
    for choice in choices:
        component = Component(DATASETS, choice)
        root = dataset_root(cfg, component)
        if root:
            component.args.pop("root", None)  # --data replaces it
        with keeping_random_state():
            # The same seed for all, so that datasets that each make one random split agree on it.
            reseed(cfg.SEED, "dataset")
            part = component.build(root=root, training_classes=classes)
        if not (hasattr(part, "__len__") and hasattr(part, "__getitem__") and len(part)):
            raise UserError(f"{choice.where('NAME')}: {component} is empty, or is not a sequence of samples.")
        own = _classes(cfg, part, component)
        if classes is not None and own != list(classes):
            raise UserError(
                f"{choice.where('NAME')}: {component} has {len(own)} classes ({some_of(own)}), but the model's are "
                f"{len(classes)} others or in another order ({some_of(classes)}). Their labels would not agree."
            )
        classes = own
        parts.append((choice.NAME, part))
    return Dataset(parts, list(classes or ()))


def _classes(cfg: Config, part: Any, component: Component) -> list[str]:
    count = cfg.MODEL.NUM_CLASSES
    names = getattr(part, "classes", None)
    names = [str(name) for name in (range(count) if names is None else names)]
    if not names:
        raise UserError(f"{component} has no `classes`. Give it a list of their names, or set MODEL.NUM_CLASSES.")
    if 0 < count < len(names):
        raise UserError(
            f"{cfg.MODEL.where('NUM_CLASSES')} is {count}, but {component} has {len(names)} classes. "
            "Leave the key at 0 to take the number from the data."
        )
    return names + [f"(unused {label})" for label in range(len(names), count)]
