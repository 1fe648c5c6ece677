"""Has a model fit its head to the classes that its starting weights lack, before step 0.

A model takes part by having `fit_head(batches, labels)`, which docs/fine_tuning.md describes.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.config.node import Config
from framework.data.build import make_test_mapper, make_training_mapper, pixel_format
from framework.data.datasets.joined import Dataset
from framework.data.loader.batch_maker import BatchMaker
from framework.data.sampler import BatchPlan
from framework.distributed import comm
from framework.distributed.device import choose_device
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.errors import some_of
from framework.modeling.class_names import pair_names
from framework.runtime.log import logger, progress_bar
from framework.runtime.seeding import derive_seed, preserve_random_state, reseed
from framework.solver.cudnn import without_autotuning
from framework.structures import map_tensors
from framework.weights.weight_file import Weights

DEFAULT_IMAGES = 200


def labels_to_fit(model: nn.Module, classes: Sequence[str], weights: Weights | None) -> list[int]:
    """Returns the labels that the model is to fit: those that MODEL.WEIGHTS lacks, or else its `pretrained_classes`."""
    if not hasattr(model, "fit_head") or not getattr(model, "fit_images", DEFAULT_IMAGES):
        return []
    if weights and not weights.vocabulary.classes:  # bare tensors, whose head is loaded as it is
        return []
    known = weights.vocabulary.classes if weights else getattr(model, "pretrained_classes", ())
    return [label for label, row in enumerate(pair_names(classes, known)) if row is None]


def fit_head(cfg: Config, model: Any, dataset: Dataset, labels: list[int]) -> None:
    """Fits the head in place, and leaves the model on its device. It is collective.

    Rank 0 does the work, one image at a time, so the result does not depend on the batch or the number of processes.
    """
    started, device = time.perf_counter(), choose_device(cfg)
    indices = choose_images(dataset, labels, getattr(model, "fit_images", DEFAULT_IMAGES), cfg.SEED)
    names = some_of(repr(dataset.classes[label]) for label in labels)
    logger.info(f"Fitting the head to {names}, on {len(indices):,} training images.")
    model.to(device)
    with wait_for_slow_hosts():
        if comm.rank() == 0:
            fit_head_on(cfg, model, dataset, indices, labels)
    comm.broadcast_tensors(tensor.detach() for tensor in (*model.parameters(), *model.buffers()))
    logger.info(f"The head is fitted, in {time.perf_counter() - started:.0f} s.")


def fit_head_on(cfg: Config, model: Any, dataset: Dataset, indices: list[int], labels: list[int]) -> None:
    """Fits the head to some of the images, in this process alone. The model is on its device."""
    modes, device = {module: module.training for module in model.modules()}, choose_device(cfg)
    with preserve_random_state(), torch.no_grad(), without_autotuning():
        reseed(cfg.SEED, "head", device=device)
        model.eval().fit_head(_Batches(cfg, dataset, indices, device), labels)
    for module, training in modes.items():
        module.training = training


def choose_images(dataset: Dataset, labels: Sequence[int], count: int, seed: int) -> list[int]:
    """Returns up to `count` random images. Up to half are chosen for `labels`, so that a rare class has examples."""
    order: list[int] = np.random.RandomState(derive_seed(seed, "head")).permutation(len(dataset)).tolist()
    if len(order) <= count or not all(hasattr(part.samples, "labels_of") for part in dataset.parts):
        return sorted(order[:count])
    labels_of, wanted = dataset.image_labels(), set(labels)
    seen = Counter[int]()
    turns = {}  # an image's turn is n if it is the nth example of one of its classes
    for index in order:
        if present := wanted.intersection(labels_of[index]):
            seen.update(present)
            turns[index] = min(seen[label] for label in present)
    examples = sorted(turns, key=turns.__getitem__)[: (count + 1) // 2]
    return sorted(list(dict.fromkeys([*examples, *order]))[:count])


class _Batches:
    """Yields each image as a batch of one on the device, with the transforms of evaluation and a training target."""

    def __init__(self, cfg: Config, dataset: Dataset, indices: list[int], device: torch.device) -> None:
        mapper = replace(make_test_mapper(cfg, dataset.task), mode="train")
        if mapper.keeps_scale:  # an image may be far larger than the part that training shows
            mapper = make_training_mapper(cfg, dataset)
        self._make, self._pixels = BatchMaker(dataset, mapper, training=True), pixel_format(cfg, "DATASETS.TRAIN")
        self._plans = [BatchPlan([index], (cfg.SEED, "head"), index, 1) for index in indices]
        self._device = device

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        with progress_bar("Fitting the head", len(self._plans), unit="image") as bar:
            for plan in self._plans:
                images, targets = map_tensors(lambda tensor: tensor.to(self._device), tuple(self._make(plan)))
                yield self._pixels.apply(images), targets
                bar.update()
