"""Building the config's datasets, and joining their classes by name."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from framework.annotations.class_names import describe_untrained, merged_names, untrained_classes
from framework.annotations.content import Hashes, file_hashes
from framework.annotations.splits import role_of
from framework.annotations.trained_split import Split
from framework.config.node import Config
from framework.data.datasets.holdout import HoldOut
from framework.data.datasets.indexed import IndexedDataset
from framework.data.datasets.joined import Dataset, Part, hashes_of_files
from framework.data.datasets.location import dataset_root, datasets_in, location_of
from framework.data.images.image_file import as_image_file
from framework.errors import UserError, some_of
from framework.registry import DATASETS
from framework.registry.component import Component, PerComponent
from framework.runtime.log import logger, muted
from framework.runtime.seeding import peek_random_numbers, preserve_random_state, reseed
from framework.tasks.build import build_task
from framework.tasks.task import Task
from framework.tasks.vocabulary import ObjectField, Vocabulary


def build_training_set(cfg: Config, earlier: Split | None = None) -> Dataset:
    """Returns DATASETS.TRAIN, joined.

    Its classes are the first dataset's, followed by those that the others add, and then by `_classes_of_tests`.
    """
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Name a registered dataset; `visionrig list` shows them.")
    task = build_task(cfg)
    parts: list[Part] = []
    classes: list[str] = []
    keypoints: list[str] = []
    backgrounds = []  # datasets with no annotations, whose images show none of the classes
    for choice in cfg.DATASETS.TRAIN:
        part, label = _build_part(cfg, choice, task, classes, earlier, is_test=False), _describe(choice)
        is_background = not getattr(part.samples, "is_annotated", True)
        if is_background:
            backgrounds.append(part.samples)
        if len(backgrounds) == len(cfg.DATASETS.TRAIN):
            raise UserError(f"{_source(part, label)} has no annotations, so there is nothing to train on.")
        own, known = _own_classes(part.samples, label, classes, cfg.MODEL.NUM_CLASSES, task), set(classes)
        classes = classes + [name for name in own if name not in known]
        if "keypoints" in task.fields and (not is_background or part.samples.keypoint_names):
            keypoints = _join_keypoints(part.samples, label, keypoints)
        parts.append(_with_label_map(part, label, own, classes))
    for samples in backgrounds:
        samples.keypoint_names = tuple(keypoints)
    if any(map(_has_undeclared_classes, parts)):
        classes = classes + _classes_of_tests(cfg, classes, earlier)
    task.vocabulary = Vocabulary(_pad_classes(cfg.MODEL, classes), keypoints)
    if task.object_fields:
        # The test sets' values count too, so that one that is too rare to be in training has its code.
        fields = _code_fields(task, parts, {}, _test_parts(cfg, classes, earlier), is_trained=True)
        task.vocabulary = replace(task.vocabulary, object_fields=fields)
    dataset = Dataset(parts, task, earlier)
    dataset.streams = {name: _build_stream(cfg, each, task, earlier) for name, each in cfg.DATASETS.STREAMS.items()}
    return dataset


def _has_undeclared_classes(part: Part) -> bool:
    return any(not each.index.declares_classes for each in part.indexed)


def _classes_of_tests(cfg: Config, trained: list[str], earlier: Split | None) -> list[str]:
    """Returns the classes that only the test sets have, in a format that could not have declared them for training."""
    added: list[str] = []
    for part in filter(_has_undeclared_classes, _test_parts(cfg, trained, earlier)):
        if names := untrained_classes([*trained, *added], getattr(part.samples, "used_classes", ())):
            logger.warning(describe_untrained(part.indexed[0].index.source, names))
            added += names
    return added


def _test_parts(cfg: Config, trained: list[str], earlier: Split | None) -> list[Part]:
    """Returns the test sets that can be built. Evaluation builds them again, and reports what it finds."""
    parts = []
    for choice in cfg.DATASETS.TEST:
        with suppress(UserError), muted():
            parts.append(_build_part(cfg, choice, build_task(cfg), trained, earlier, is_test=True))
    return parts


def _code_fields(
    task: Task, parts: list[Part], known: dict[str, ObjectField], others: Sequence[Part] = (), is_trained: bool = False
) -> dict[str, ObjectField]:
    """Codes the further fields of the objects in `parts`, and returns `known` with the task's other fields added."""
    if not task.object_fields:
        return known
    from framework.data.datasets.object_fields import code_fields, find_fields

    new = find_fields({name: kind for name, kind in task.object_fields.items() if name not in known}, parts, others)
    if new:
        logger.info(f"Of each object's fields, {', '.join(f'`{name}` is {each}' for name, each in new.items())}.")
    code_fields(parts, known | new, is_trained)
    return known | new


def _build_stream(cfg: Config, stream: Config, task: Task, earlier: Split | None) -> Dataset:
    """Returns one of DATASETS.STREAMS, under the classes of DATASETS.TRAIN."""
    if not stream.DATASETS:
        raise UserError(f"{stream.where('DATASETS')} is empty. Name a registered dataset, such as `unlabelled`.")
    parts = []
    for choice in stream.DATASETS:
        part, label = _build_part(cfg, choice, task, task.classes, earlier, is_test=False), _describe(choice)
        own = [str(name) for name in getattr(part.samples, "classes", ())]
        _refuse_unknown_classes(part, label, own, task.classes)
        if "keypoints" in task.fields and own:
            _join_keypoints(part.samples, label, task.vocabulary.keypoints)
        parts.append(_with_label_map(part, label, own, task.classes))
    _code_fields(task, parts, task.vocabulary.object_fields, is_trained=True)
    return Dataset(parts, task, earlier)


def build_test_set(cfg: Config, choice: Config, model: Vocabulary, earlier: Split | None = None) -> Dataset:
    """Returns one entry of DATASETS.TEST, under the model's classes. What `model` leaves empty is the dataset's."""
    task, label = build_task(cfg), _describe(choice)
    part = _build_part(cfg, choice, task, model.classes, earlier, is_test=True)
    _merge_as_the_model_does(part.samples, model.classes)
    own = _own_classes(part.samples, label, model.classes, cfg.MODEL.NUM_CLASSES, task)
    classes = model.classes or _pad_classes(cfg.MODEL, own)
    for each in part.indexed:
        if len(damaged := each.index.damaged):
            raise UserError(
                f"{each.index.source}: {len(damaged)} of the images to evaluate on are damaged: "
                f"{some_of(map(each.file_name, damaged))}. Replace them, or remove them from the data."
            )
    _refuse_unknown_classes(part, label, own, classes)
    keypoints = _join_keypoints(part.samples, label, model.keypoints) if "keypoints" in task.fields else []
    task.vocabulary = Vocabulary(classes, keypoints, _code_fields(task, [part], model.object_fields))
    return Dataset([_with_label_map(part, label, own, classes)], task)


def make_holdout(cfg: Config, dataset: Component, earlier: Split | None = None, is_test: bool = False) -> HoldOut:
    """Returns a dataset's hold-out. Training sets images aside only if a test set asks for the same data's."""
    validating = [
        location_of(cfg, each)
        for each in datasets_in(cfg.DATASETS.TEST)
        if role_of(str(each.args.get("split"))) == "val" and "holdout" in each.signature.supplied
    ]
    holds_out = is_test or location_of(cfg, dataset) in validating
    holdout = HoldOut(cfg.DATASETS.HOLDOUT if holds_out else 0.0, cfg.DATASETS.HOLDOUT_SEED, earlier or Split())
    if cfg.DATASETS.FOLDS and holds_out and _is_cross_validated(cfg, dataset, is_test):
        holdout = holdout.for_fold(cfg.DATASETS.FOLD, cfg.DATASETS.FOLDS)
    return holdout if is_test else replace(holdout, evaluated=partial(_evaluated_hashes, cfg, earlier))


def _is_cross_validated(cfg: Config, dataset: Component, is_test: bool) -> bool:
    """Tells whether a dataset is one side of a fold: not a `val` that is trained on, nor a test set of other data."""
    if not is_test:
        return role_of(str(dataset.args.get("split"))) != "val"
    trained = [location_of(cfg, each) for each in datasets_in(cfg.DATASETS.TRAIN)]
    return not trained or location_of(cfg, dataset) in trained


def require_fold(training: Dataset | None, tests: Sequence[Dataset]) -> None:
    """Refuses a cross-validation unless a test set is a fold, and training leaves that fold out."""
    folds = [each.drawn.held_out for test in tests for part in test.parts for each in part.holdouts if each.folds]
    if not any(map(len, folds)):
        raise UserError(
            "Cross-validation needs a test set with `split: val` that reads the same data as DATASETS.TRAIN, through a "
            "dataset that takes the run's hold-out. Those of files do, and mnist, cifar10 and shapes do not."
        )
    if training and (count := np.isin(np.concatenate(folds), training.split.held_out, invert=True).sum()):
        raise UserError(
            f"{count:,} images of the fold that is held out would be trained on. For cross-validation, DATASETS.TRAIN "
            "has to read that data by the split `train` and DATASETS.TEST by `val`, and no other training set may have "
            "those images."
        )


def _evaluated_hashes(cfg: Config, earlier: Split | None) -> list[Hashes]:
    """Returns the hashes of the test sets' image files."""
    with muted():  # evaluation builds them again, and logs what it finds
        parts = [_build_part(cfg, choice, build_task(cfg), [], earlier, is_test=True) for choice in cfg.DATASETS.TEST]
    found = []
    for part in parts:
        own = [each.drawn.held_out for each in part.holdouts]
        own += [_hashes_of_images(each) for each in (part.samples, *part.nested)]
        if not any(map(len, own)):
            logger.warning(
                f"The test set {part.name!r} names no image files, so unlabelled images are not checked against it."
            )
        found += own
    return found


def _hashes_of_images(samples: Any) -> Hashes:
    """Returns the hashes of the files that a dataset names or, failing that, returns as its images."""
    hashes = samples.hashes if isinstance(samples, IndexedDataset) else hashes_of_files(samples)
    if len(hashes) or not (isinstance(first := samples[0], tuple | list) and as_image_file(first[0])):
        return hashes
    files = (as_image_file(samples[position][0]) for position in range(len(samples)))
    paths = [os.path.abspath(str(file.path)) for file in files if file]
    return file_hashes(paths, paths[0])


# For a dataset that is nested in a hook, a step or a model too.
DATASETS.providers.update(root=dataset_root, holdout=make_holdout, task=lambda cfg, dataset: build_task(cfg))


def _build_part(
    cfg: Config, choice: Config, task: Task, classes: list[str], earlier: Split | None, is_test: bool
) -> Part:
    component, holdouts = Component(DATASETS, choice), []

    def holdout(dataset: Component) -> HoldOut:
        holdouts.append(make_holdout(cfg, dataset, earlier, is_test))
        return holdouts[-1]

    with preserve_random_state():
        # The same seed for all, so that datasets that each make one random split agree on it.
        reseed(cfg.SEED, "dataset")
        untouched = peek_random_numbers()
        samples = component.build(cfg, training_classes=classes or None, task=task, holdout=PerComponent(holdout))
        is_seeded = peek_random_numbers() != untouched or any(map(_takes_seed, component.walk()))
    is_stream = hasattr(samples, "__iter__") and not hasattr(samples, "__getitem__")
    if is_stream or isinstance(samples, IterableDataset):
        raise UserError(
            f"{_describe(choice)} is a stream, and a run could not resume on it: that takes any sample by its "
            "number. Give it `__len__` and `__getitem__`, or give its parquet files or tar shards as --data."
        )
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__") and len(samples)):
        raise UserError(f"{_describe(choice)} is empty, or is not a sequence of samples.")
    try:
        task.check_dataset(samples)
    except UserError as error:
        raise UserError(f"{_describe(choice)} does not suit the model {cfg.MODEL.NAME!r}: {error}") from None
    nested = [each.built for each in component.walk() if each.registry is DATASETS][1:]
    places = [location_of(cfg, each) for each in datasets_in([choice])]
    origin = getattr(samples, "origin", None) or (choice.NAME, component.args, places)
    if folds := [(each.fold, each.folds) for each in holdouts if each.folds]:
        origin = (origin, folds)
    return Part(choice.NAME, samples, None, nested, holdouts, origin, is_seeded)


def _takes_seed(component: Component) -> bool:
    return any(mark.key == "SEED" and component.takes(name) for name, mark in component.signature.supplied.items())


def _describe(choice: Config) -> str:
    return f"{choice.where('NAME')}: the dataset {choice.NAME!r}"


def _source(part: Part, label: str) -> object:
    return part.indexed[0].index.source if part.indexed else label


def _own_classes(samples: Any, label: str, known: Sequence[str], num_classes: int, task: Task) -> list[str]:
    if task.needs_classes and getattr(samples, "is_unlabelled", False):
        raise UserError(f"{label} has no labels, which the task {task.name!r} needs. Put it in DATASETS.STREAMS.")
    names = getattr(samples, "classes", None)
    if names is None and known and list(known) != list(map(str, range(len(known)))):
        raise UserError(f"{label} has no `classes`, so its labels cannot be joined to {some_of(known)}.")
    own = [str(name) for name in (range(num_classes) if names is None else names)]
    # A Pascal VOC split knows only the classes that it has objects of, which may be none.
    if task.needs_classes and not own and not (known and names is not None):
        raise UserError(f"{label} has no `classes`. Give it a list of their names, or set MODEL.NUM_CLASSES.")
    return own


def _merge_as_the_model_does(samples: Any, classes: list[str]) -> None:
    """Gives `crane (134)` and `crane (517)` their shared name again, for a model that has them as one class."""
    if hasattr(samples, "used_classes") and (merged := merged_names(samples.classes, set(classes))):
        logger.warning(f"The model does not tell these apart, so those of one name count as one: {some_of(merged)}.")
        samples.classes = [merged.get(name, name) for name in samples.classes]
        samples.used_classes = [merged.get(name, name) for name in samples.used_classes]


def _refuse_unknown_classes(part: Part, label: str, own: list[str], classes: list[str]) -> None:
    if unknown := sorted(set(getattr(part.samples, "used_classes", own)) - set(classes)):
        raise UserError(
            f"{_source(part, label)} has classes that training does not declare: {some_of(map(repr, unknown))}. "
            f"The model's {len(classes)} are {some_of(map(repr, classes))}."
        )


def _with_label_map(part: Part, label: str, own: list[str], classes: list[str]) -> Part:
    if own == classes[: len(own)]:
        return part
    label_of = {name: number for number, name in enumerate(classes)}
    if len(label_of) < len(classes):
        repeated = {name for number, name in enumerate(classes) if label_of[name] != number}
        raise UserError(f"{label} cannot be joined by name: several classes are {some_of(repeated)}.")
    return replace(part, label_map=torch.tensor([label_of.get(name, -1) for name in own]))


def _pad_classes(model: Config, classes: list[str]) -> list[str]:
    count = model.NUM_CLASSES
    if 0 < count < len(classes):
        raise UserError(
            f"{model.where('NUM_CLASSES')} is {count}, but the data has {len(classes)} classes. "
            "Leave the key at 0 to take the number from the data."
        )
    return classes + [f"(unused {label})" for label in range(len(classes), count)]


def _join_keypoints(samples: Any, label: str, known: list[str]) -> list[str]:
    from framework.annotations.ground_truth import unnamed

    own = getattr(samples, "keypoint_names", None)
    if own is None or not (own or known):
        raise UserError(f"{label} has no `keypoint_names`, which a model for keypoints needs.")
    own = list(map(str, own))
    if own and known and own != list(known) and own != list(unnamed(len(known))):
        raise UserError(f"{label} has the keypoints {some_of(own, 20)}, but the model's are {some_of(known, 20)}.")
    return known or own
