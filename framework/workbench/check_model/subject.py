"""Builds the model under test, and the batches that it is tested on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from framework.config.node import Config
from framework.data.build import make_stream_mapper, make_test_mapper, make_training_mapper, training_pixel_format
from framework.data.datasets.build import build_training_set
from framework.data.datasets.joined import Dataset, Part
from framework.data.datasets.location import is_nowhere
from framework.data.images.convert import as_bands
from framework.data.loader.batch_maker import BatchMaker
from framework.data.mapper import Mapper
from framework.data.sampler import BatchPlan
from framework.distributed.device import choose_device
from framework.engine.held_tensors import find_held
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.train_step import build_step
from framework.engine.updater import check_losses
from framework.errors import UserError
from framework.evaluation.predict import predict_batch
from framework.modeling.build import build_starting_model
from framework.registry import DATASETS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.solver.build import make_optimizer, make_precision
from framework.solver.precision import Precision
from framework.structures import Batch, Streams, map_tensors
from framework.tasks.build import build_task

_IMAGES, _MOST_OF_A_TARGET, _MOST_LOOKED_AT = 8, 4, 400  # in choosing the batch to overfit
_STREAM_IMAGES = 2  # of each of DATASETS.STREAMS, which go with every batch
_SMALL_SIDE = 128  # the most that a task's own samples are resized to


class Subject:
    """Holds the model that `check-model` tests, and its batches on the device.

    Attributes:
        augmented_batch: two images of the config's data, after its augmentation.
        batch: the batch to overfit, with the targets of training.
        test_batch: the same samples, with the targets of evaluation.
        one_image: a batch of one at the size of evaluation. It is the last of `test_batch` if that is from the data.
        has_own_samples: whether those two batches are the task's `overfit_samples`, and not from the data.
    """

    def __init__(self, cfg: Config) -> None:
        self.device = choose_device(cfg)
        self.cfg = cfg = _substitute_missing_data(cfg)
        self.precision, self._fp32 = make_precision(cfg, self.device), Precision("fp32", self.device)
        dataset = build_training_set(cfg)
        self.task, self.vocabulary = dataset.task, dataset.vocabulary
        augmenting, testing = make_training_mapper(cfg, dataset), make_test_mapper(cfg, self.task)
        self._pixels = training_pixel_format(cfg, self.task)
        order = np.random.RandomState(0).permutation(len(dataset))[:_MOST_LOOKED_AT].tolist()
        self.augmented_batch = self._make_batch(dataset, augmenting, (order * 2)[:2], augments=True)
        self._streams = {
            name: self._make_batch(
                stream,
                make_stream_mapper(cfg, name, self.task, augmenting.max_iters),
                [index % len(stream) for index in range(_STREAM_IMAGES)],
            )
            for name, stream in dataset.streams.items()
        }
        samples = self.task.overfit_samples()
        self.has_own_samples = bool(samples)
        if samples:
            self._use_samples(samples, testing)
        else:
            self._use_data(dataset, order, augmenting, testing)
        self.model = build_starting_model(cfg, self.vocabulary)
        self.task.speed_up_checks(self.model)
        self._step = build_step(cfg, self.vocabulary.classes, self.device)
        self._steps = getattr(self._step, "parts", [self._step])
        if any(isinstance(step, Hook) for step in self._steps):
            # It may set itself up in the events of a run's start.
            runner = Runner(self.model, self._step, cfg, self.device, make_optimizer(cfg, self.model), None)
            runner.max_iters = runner.iters_per_epoch = augmenting.max_iters
            runner.call("before_restore")
            runner.call("before_run")

    def step_parameters(self) -> list[Any]:
        """Returns the parameters that the step function holds, which a run trains beside the model's."""
        held = find_held(self._steps, self.model)
        return [*held.parameters.values(), *held.self_trained]

    def compute_losses(self, batch: Batch, autocast: bool = False) -> dict[str, Tensor]:
        """Calls the config's step function on a copy of the batch, which it may change."""
        self.model.train()
        batch = batch.holding(*batch)
        batch.streams = Streams(self._streams)
        batch = batch.map_streams(lambda each: each.holding(*map_tensors(torch.clone, tuple(each))))
        with (self.precision if autocast else self._fp32).autocast():
            return check_losses(self._step(self.model, batch))

    @torch.no_grad()
    def predict(self, batch: Batch, model: nn.Module | None = None, autocast: bool = False) -> tuple[Any, Any]:
        """Returns the (predictions, targets) that evaluators would get."""
        model, precision = self.model if model is None else model, self.precision if autocast else self._fp32
        model.eval()
        return predict_batch(self.task, model, map_tensors(torch.clone, batch.images), batch.targets, precision)

    def _use_samples(self, samples: list[tuple[Image.Image, Any]], testing: Mapper) -> None:
        small, tones = self.cfg.thawed(), testing.decoder.tones
        small.INPUT.MIN_SIZE_TEST = min(_SMALL_SIDE, small.INPUT.MIN_SIZE_TEST)
        fitted = [(as_bands(picture, tones), target) for picture, target in samples]
        dataset, mapper = Dataset([Part("overfit_samples", fitted)], self.task), make_test_mapper(small, self.task)
        self.batch = self._make_batch(dataset, replace(mapper, mode="train"), range(len(samples)))
        self.test_batch = self._make_batch(dataset, mapper, range(len(samples)))
        image = samples[0][0].resize(self.task.generated_size[::-1]) if self.task.generated_size else samples[0][0]
        self.one_image = self._to_device(*self.task.collate([testing.map_image(as_bands(image, tones))], False), 1)

    def _use_data(self, dataset: Dataset, order: list[int], augmenting: Mapper, testing: Mapper) -> None:
        # Without test transforms, the training ones may be all that gives the images one size, or makes their views.
        has_views = type(self.augmented_batch.images) is tuple
        augments = has_views or not testing.transforms
        training = augmenting if augments else replace(testing, mode="train")
        indices = self._choose_varied_samples(dataset, training, order)
        self.batch = self._make_batch(dataset, training, indices, augments)
        if testing.transforms or has_views or self.task.has_spatial_targets:
            self.test_batch = self._make_batch(dataset, testing, indices)
        else:
            self.test_batch = self.batch
        self.one_image = Batch(*self.task.split(*self.test_batch, slice(len(indices) - 1, None)), 1)

    def _choose_varied_samples(self, dataset: Dataset, mapper: Mapper, order: list[int]) -> list[int]:
        """Returns indices of which only a few share a target, so that no constant prediction is mostly right."""
        if not self.task.implements("count_correct"):
            return order[:_IMAGES]
        chosen, counts = [], Counter[str]()
        for index, target in zip(order, self._load_targets(dataset, mapper, order), strict=True):
            counts[key := str(map_tensors(Tensor.tolist, target))] += 1
            if counts[key] <= _MOST_OF_A_TARGET:
                chosen.append(index)
            if len(chosen) == _IMAGES:
                break
        if len(counts) < 2:
            raise UserError(f"All {counts.total()} training images that were looked at have the target {key[:80]}.")
        return chosen

    def _load_targets(self, dataset: Dataset, mapper: Mapper, indices: list[int]) -> Iterator[Any]:
        make = BatchMaker(dataset, mapper, training=True)
        return (make(BatchPlan([index], (self.cfg.SEED, "check"), 0, 1)).targets for index in indices)

    def _make_batch(self, dataset: Dataset, mapper: Mapper, indices: Sequence[int], augments: bool = False) -> Batch:
        plan = BatchPlan(list(indices), (self.cfg.SEED, "check"), 0, len(indices))
        images, targets = BatchMaker(dataset, mapper, training=mapper.mode == "train")(plan)
        return self._to_device(images, targets, len(indices), self._pixels.draws(plan) if augments else ())

    def _to_device(self, images: Any, targets: Any, size: int, draws: Sequence[Tensor] = ()) -> Batch:
        images, targets, draws = map_tensors(lambda tensor: tensor.to(self.device), (images, targets, draws))
        return Batch(self._pixels.apply(images, draws), targets, size)


def _substitute_missing_data(cfg: Config) -> Config:
    """Returns the config for one process, with the task's generated dataset if its own is not on this machine."""
    cfg, task = cfg.thawed(), build_task(cfg)
    cfg.DISTRIBUTED.STRATEGY = "ddp"
    name = task.generated_dataset
    if name and all(is_nowhere(cfg, Component(DATASETS, choice)) for choice in cfg.DATASETS.TRAIN):
        logger.info(f"The config's data is not at hand, so generated {name} stand in for it. --data names its folder.")
        size = task.generated_size or (cfg.INPUT.SIZE[0], cfg.INPUT.SIZE[-1])
        cfg.DATASETS.TRAIN = [{"NAME": name, "ARGS": {"size": list(size)}}]
        for stream in cfg.DATASETS.STREAMS.values():
            stream.DATASETS = cfg.DATASETS.TRAIN
        cfg.INPUT.KEYPOINT_FLIP_PAIRS, cfg.INPUT.FIELD_FLIP_PAIRS = [], None
        if len(getattr(DATASETS.get(name), "classes", ())) > cfg.MODEL.NUM_CLASSES:
            cfg.MODEL.NUM_CLASSES = 0
    return cfg
