"""The model under test, and the batches that it is tested on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import RoIHeads

from framework.config.node import Config
from framework.data.build import evaluation_sample_maker, training_pixel_format, training_sample_maker
from framework.data.datasets.build import build_training_set
from framework.data.datasets.joined import Dataset, Part
from framework.data.datasets.location import is_nowhere
from framework.data.datasets.shapes import Shapes
from framework.data.inverse_transform import Frame
from framework.data.loader.batch_maker import BatchMaker
from framework.data.mapper import SampleMaker
from framework.data.sampler import BatchPlan
from framework.distributed.device import choose_device
from framework.engine.train_step import build_step
from framework.engine.updater import check_losses
from framework.errors import UserError
from framework.evaluation.predicting import classify, find_objects
from framework.modeling.build import build_starting_model
from framework.registry import DATASETS
from framework.registry.component import Component
from framework.runtime.log import logger
from framework.runtime.seeding import reseed
from framework.solver.build import make_precision
from framework.solver.precision import Precision
from framework.structures import Batch, map_tensors
from framework.tasks.build import task_of
from framework.tasks.collate import Sample, collate_classification, collate_detection
from framework.tasks.vocabulary import Vocabulary

_IMAGES, _MOST_OF_A_CLASS, _MOST_LOOKED_AT = 8, 4, 400  # in a classifier's batch
_SCENES = (((128, 160), 2), ((144, 120), 1))  # a detector's: the size and the index of two generated images
_SMALL_SIDE = 128
_REGIONS = 32  # that an R-CNN trains on in each image. With its usual 512, its heads take nearly all the time
_PHOTO = (480, 640)


class Subject:
    """Attributes:
    own_batch: two images of the config's data, after its augmentation.
    batch: what is learnt by heart. A detector's is small and generated, with a few plain objects.
    one_image: at the size of evaluation.
    """

    def __init__(self, cfg: Config) -> None:
        self.task, self.device = task_of(cfg), choose_device(cfg)
        self.cfg = cfg = _with_some_data(cfg)
        self.precision, self._fp32 = make_precision(cfg, self.device), Precision("fp32", self.device)
        dataset = build_training_set(cfg)
        self.vocabulary, augmented = dataset.vocabulary, training_sample_maker(cfg, dataset)
        order = np.random.RandomState(0).permutation(len(dataset))[:_MOST_LOOKED_AT].tolist()
        self.own_batch = self._collated(list(self._samples(dataset, augmented, (order * 2)[:2])), augments=True)
        plain = evaluation_sample_maker(cfg) if cfg.INPUT.TEST_TRANSFORMS else augmented
        if self.task.detects:
            small = cfg.thawed()
            small.INPUT.MIN_SIZE_TEST = min(_SMALL_SIDE, cfg.INPUT.MIN_SIZE_TEST)
            self.batch = self._collated([self._scene(evaluation_sample_maker(small), *each) for each in _SCENES])
            self.one_image = self._collated([self._scene(plain, _PHOTO, 0)]).images
        else:
            self.batch = self._collated(_of_several_classes(self._samples(dataset, plain, order)), plain is augmented)
            self.one_image = self.batch.images[:1]
        self.model = build_starting_model(cfg, self.vocabulary)
        for stage in self.model.modules():
            if isinstance(stage, RoIHeads):
                stage.fg_bg_sampler.batch_size_per_image = min(stage.fg_bg_sampler.batch_size_per_image, _REGIONS)
        self._step = build_step(cfg, self.vocabulary.classes, self.device)

    def losses(self, batch: Batch, autocast: bool = False) -> dict[str, Tensor]:
        """By the config's step function. It gets a copy, which it may change."""
        self.model.train()
        images, targets = map_tensors(torch.clone, tuple(batch))
        with (self.precision if autocast else self._fp32).autocast():
            return check_losses(self._step(self.model, Batch(images, targets, batch.size)))

    @torch.no_grad()
    def predictions(self, images: Any, model: nn.Module | None = None, autocast: bool = False) -> Any:
        """On the CPU, and for a detector checked as evaluation checks them."""
        model, images = self.model if model is None else model, map_tensors(torch.clone, images)
        model.eval()
        precision = self.precision if autocast else self._fp32
        if not self.task.detects:
            return classify(model, images, None, precision)[0]
        frames = [Frame(size, (1.0, 1.0), (0.0, 0.0)) for size in images.sizes]
        return find_objects(model, images, frames, precision, len(self.vocabulary.classes))

    def _samples(self, dataset: Dataset, maker: SampleMaker, indices: Sequence[int]) -> Iterator[Sample]:
        make = maker.for_detector if self.task.detects else maker.for_classifier
        one = BatchMaker(dataset, make, lambda samples, name, classes: samples[0], substitutes=True)
        return (one(BatchPlan([index], (self.cfg.SEED, "check"), place, 1)) for place, index in enumerate(indices))

    def _scene(self, maker: SampleMaker, size: tuple[int, int], index: int) -> Sample:
        shapes = Shapes("train", size, len(self.vocabulary.keypoints), True, self.task.masks, self.task.keypoints)
        reseed("scene", index)
        image, target = maker.for_detector(Dataset([Part("shapes", shapes)], Vocabulary()), index)
        return image, target | {"labels": target["labels"] % len(self.vocabulary.classes)}

    def _collated(self, samples: list[Sample], augments: bool = False) -> Batch:
        collate = collate_detection if self.task.detects else collate_classification
        batch = collate(samples, lambda place: f"image {place + 1}", len(self.vocabulary.classes))
        pixels = training_pixel_format(self.cfg)
        draws = pixels.draws(BatchPlan([0] * len(samples), (self.cfg.SEED, "check"), 0, len(samples))) * augments
        images, targets, draws = map_tensors(lambda tensor: tensor.to(self.device), (*batch, draws))
        return Batch(pixels.apply(images, draws), targets, len(samples))


def _with_some_data(cfg: Config) -> Config:
    cfg = cfg.thawed()
    cfg.DISTRIBUTED.STRATEGY = "ddp"
    if all(is_nowhere(cfg, Component(DATASETS, choice)) for choice in cfg.DATASETS.TRAIN):
        logger.info("The config's data is not at hand, so generated shapes stand in for it. --data names its folder.")
        size = _PHOTO if task_of(cfg).detects else (cfg.INPUT.SIZE[0], cfg.INPUT.SIZE[-1])
        cfg.DATASETS.TRAIN = [{"NAME": "shapes", "ARGS": {"size": list(size)}}]
        cfg.INPUT.KEYPOINT_FLIP_PAIRS = []
        cfg.MODEL.NUM_CLASSES *= len(Shapes.classes) <= cfg.MODEL.NUM_CLASSES
    return cfg


def _of_several_classes(samples: Iterator[Sample]) -> list[Sample]:
    """So that no constant answer is mostly right."""
    chosen, counts = [], Counter[Any]()
    for image, label in samples:
        counts[key := str(np.asarray(label))] += 1
        chosen += [(image, label)] * (counts[key] <= _MOST_OF_A_CLASS)
        if len(chosen) == _IMAGES:
            break
    if len(counts) < 2:
        raise UserError(f"All {counts.total()} training images that were looked at have the label {key}.")
    return chosen
