"""Building the config's datasets, and joining their classes by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from framework.annotations.holdout import Split
from framework.annotations.keypoints import unnamed
from framework.annotations.splits import role_of
from framework.config.node import Config
from framework.data.datasets.indexed import IndexedDataset
from framework.data.datasets.joined import Dataset, Part
from framework.data.datasets.location import dataset_root
from framework.errors import UserError, some_of
from framework.registry import DATASETS
from framework.registry.component import Component
from framework.runtime.seeding import preserve_random_state, reseed
from framework.tasks.build import task_of
from framework.tasks.classification.dataset import ClassificationDataset
from framework.tasks.detection.dataset import DetectionDataset
from framework.tasks.vocabulary import Vocabulary


def build_training_set(cfg: Config, earlier: Split | None = None) -> Dataset:
    """Its classes are the first dataset's, followed by those that each of the others adds."""
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Name a registered dataset; `visionrig list` shows them.")
    parts: list[Part] = []
    classes: list[str] = []
    keypoints: list[str] = []
    backgrounds: list[DetectionDataset] = []
    for choice in cfg.DATASETS.TRAIN:
        samples = _construct(cfg, choice, classes or None, _is_validated_on(cfg, choice), earlier)
        is_background = isinstance(samples, DetectionDataset) and not samples.is_annotated
        backgrounds += [samples] * is_background
        if len(backgrounds) == len(cfg.DATASETS.TRAIN):
            raise UserError(f"{samples.index.source} has no annotations, so there is nothing to train on.")
        own = _own_classes(cfg, choice, samples, classes)
        known = set(classes)
        classes = classes + [name for name in own if name not in known]
        if not is_background or samples.keypoint_names:
            keypoints = _keypoint_names(cfg, choice, samples, keypoints)
        parts.append(_part(choice, samples, own, classes))
    for samples in backgrounds:
        samples.keypoint_names = tuple(keypoints)
    return Dataset(parts, Vocabulary(_padded(cfg, classes), keypoints), earlier)


def build_test_set(cfg: Config, choice: Config, model: Vocabulary, earlier: Split | None = None) -> Dataset:
    """What `model` leaves empty is taken from the dataset."""
    samples = _construct(cfg, choice, model.classes or None, True, earlier)
    own = _own_classes(cfg, choice, samples, model.classes)
    classes = model.classes or _padded(cfg, own)
    used = own
    if isinstance(samples, DetectionDataset | ClassificationDataset):
        used = [own[label] for label in np.unique(samples.labels)]
    if isinstance(samples, IndexedDataset) and len(damaged := samples.index.damaged):
        raise UserError(
            f"{samples.index.source}: {len(damaged)} of the images to evaluate on are damaged: "
            f"{some_of(map(samples.file_name, damaged))}. Replace them, or remove them from the data."
        )
    if unknown := sorted(set(used) - set(classes)):
        source = samples.index.source if isinstance(samples, IndexedDataset) else _described(choice)
        raise UserError(
            f"{source} has classes that training does not declare: {some_of(map(repr, unknown))}. "
            f"The model's {len(classes)} are {some_of(map(repr, classes))}."
        )
    vocabulary = Vocabulary(classes, _keypoint_names(cfg, choice, samples, model.keypoints))
    return Dataset([_part(choice, samples, own, classes)], vocabulary)


def _is_validated_on(cfg: Config, training: Config) -> bool:
    """Whether a test set asks for the validation split of the same data. If none does, nothing is held out."""

    def place(choice: Config) -> tuple[object, ...]:
        component = Component(DATASETS, choice)
        return choice.NAME, component.args.get("annotations") or dataset_root(cfg, component) or choice.ARGS.get("root")

    tests = (choice for choice in cfg.DATASETS.TEST if role_of(str(choice.ARGS.get("split"))) == "val")
    return place(training) in map(place, tests)


def _described(choice: Config) -> str:
    return f"{choice.where('NAME')}: the dataset {choice.NAME!r}"


def _construct(
    cfg: Config, choice: Config, classes: Sequence[str] | None, holds_out: bool, earlier: Split | None
) -> Any:
    component, task = Component(DATASETS, choice), task_of(cfg)
    root = dataset_root(cfg, component)
    if root:
        component.args.pop("root", None)  # --data replaces it
    with preserve_random_state():
        # The same seed for all, so that datasets that each make one random split agree on it.
        reseed(cfg.SEED, "dataset")
        samples = component.build(
            root=root,
            training_classes=classes,
            detects=task.detects,
            with_masks=task.masks,
            with_keypoints=task.keypoints,
            holdout=cfg.DATASETS.HOLDOUT if holds_out else 0.0,
            seed=cfg.DATASETS.HOLDOUT_SEED,
            earlier=earlier,
            layout=cfg.DATASETS.FORMAT,
        )
    is_stream = hasattr(samples, "__iter__") and not hasattr(samples, "__getitem__")
    if is_stream or isinstance(samples, IterableDataset):
        raise UserError(
            f"{_described(choice)} is a stream, and a run could not resume on it: that takes any sample by its "
            "number. Give it `__len__` and `__getitem__`, or give its parquet files or tar shards as --data."
        )
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__") and len(samples)):
        raise UserError(f"{_described(choice)} is empty, or is not a sequence of samples.")
    if isinstance(samples, DetectionDataset) and not task.detects:
        raise UserError(
            f"{_described(choice)} has boxes, but the model {cfg.MODEL.NAME!r} is a classifier. "
            'A detector is registered with task="detection".'
        )
    return samples


def _own_classes(cfg: Config, choice: Config, samples: Any, known: Sequence[str]) -> list[str]:
    names = getattr(samples, "classes", None)
    if names is None and known and list(known) != list(map(str, range(len(known)))):
        raise UserError(f"{_described(choice)} has no `classes`, so its labels cannot be joined to {some_of(known)}.")
    own = [str(name) for name in (range(cfg.MODEL.NUM_CLASSES) if names is None else names)]
    # A Pascal VOC split knows only the classes that it has objects of, which may be none.
    if not own and not (known and names is not None):
        raise UserError(
            f"{_described(choice)} has no `classes`. Give it a list of their names, or set MODEL.NUM_CLASSES."
        )
    return own


def _part(choice: Config, samples: Any, own: list[str], classes: list[str]) -> Part:
    if own == classes[: len(own)]:
        return Part(choice.NAME, samples)
    label_of = {name: label for label, name in enumerate(classes)}
    if len(label_of) < len(classes):
        repeated = {name for label, name in enumerate(classes) if label_of[name] != label}
        raise UserError(f"{_described(choice)} cannot be joined by name: several classes are {some_of(repeated)}.")
    return Part(choice.NAME, samples, np.array([label_of.get(name, -1) for name in own], dtype=np.int64))


def _padded(cfg: Config, classes: list[str]) -> list[str]:
    count = cfg.MODEL.NUM_CLASSES
    if 0 < count < len(classes):
        raise UserError(
            f"{cfg.MODEL.where('NUM_CLASSES')} is {count}, but the data has {len(classes)} classes. "
            "Leave the key at 0 to take the number from the data."
        )
    return classes + [f"(unused {label})" for label in range(len(classes), count)]


def _keypoint_names(cfg: Config, choice: Config, samples: Any, known: list[str]) -> list[str]:
    if not task_of(cfg).keypoints:
        return []
    own = getattr(samples, "keypoint_names", None)
    if own is None or not (own or known):
        raise UserError(f"{_described(choice)} has no `keypoint_names`, which a model for keypoints needs.")
    own = list(map(str, own))
    if own and known and own != list(known) and own != list(unnamed(len(known))):
        raise UserError(
            f"{_described(choice)} has the keypoints {some_of(own, 20)}, but the model's are {some_of(known, 20)}."
        )
    return known or own
