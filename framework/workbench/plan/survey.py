"""The `Survey`, through which a task's rules look at the training data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.annotations.builder import Wanted
from framework.annotations.layout import Layout
from framework.annotations.layouts import NoLayout, recognise
from framework.annotations.trained_split import Split
from framework.checkpoint.splits import split_of_starting_weights
from framework.config.node import Config, get_cfg
from framework.data.build import make_test_mapper, pixel_format
from framework.data.datasets.build import build_training_set
from framework.data.datasets.holdout import HoldOut
from framework.data.datasets.indexed import IndexedDataset
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor, size_of
from framework.data.images.image_file import as_image_file
from framework.data.images.pixel_range import settle_range, tones_of
from framework.data.loader.batch_maker import BatchMaker
from framework.data.sampler import BatchPlan
from framework.distributed.device import choose_device, on_device
from framework.evaluation.predict import predict_batch
from framework.modeling.build import load_starting_model
from framework.modeling.head_fitting import fit_head_on, labels_to_fit
from framework.resolve import resolve_config
from framework.runtime.seeding import derive_seed
from framework.solver.build import make_precision
from framework.structures import map_tensors
from framework.tasks.plan import Plan
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.starting import StartingWeights
from framework.workbench.plan.plan_file import data_root

_FITTED_SHARE = 2 / 3  # of a probe's images. It predicts the others


class Survey:
    """Gives what a plan may depend on: the training data, the seed, the kind of device and the keys that were typed.

    Nothing that it returns has a validation image in it, whether the data has such a split, a hold-out or folds.

    Attributes:
        root: the data's folder or file.
        has_gpu: the run will use a GPU, and not the CPU.
    """

    def __init__(self, typed: Config, overrides: Sequence[str]) -> None:
        self._typed, self._overrides, self._starting = typed, overrides, StartingWeights(typed)
        self.root = data_root(typed)
        self.has_gpu = choose_device(typed).type != "cpu"

    @cached_property
    def layout(self) -> Layout | None:
        """The layout that fits the data, or None if no reader knows it."""
        with suppress(NoLayout):
            return recognise(self.root, None, self._typed.DATASETS.FORMAT)
        return None

    @property
    def model(self) -> str | None:
        """The name of the model that the command asks for, by MODEL.NAME or by a run's MODEL.WEIGHTS, if it does."""
        weights = self._starting.model
        return self.typed("MODEL.NAME") or (weights.config["MODEL"]["NAME"] if weights and weights.config else None)

    def typed(self, key: str) -> Any:
        """Returns the value that the command gives a dotted key, or None. Such a value overrides the plan's."""
        section, _, name = key.rpartition(".")
        return self._typed.at(key) if (self._typed.at(section) if section else self._typed).is_typed(name) else None

    def read(self, wanted: Wanted) -> IndexedDataset:
        """Returns the `layout`'s training images, with the `wanted` annotations as `truth`."""
        assert self.layout
        keys = self._typed.DATASETS
        holdout = HoldOut(keys.HOLDOUT, keys.HOLDOUT_SEED, self._split)
        return IndexedDataset(self.layout, "train", wanted, holdout.for_fold(keys.FOLD, keys.FOLDS))

    def training_set(self, plan: Plan) -> Dataset:
        """Returns the training set that a run of the plan would have."""
        return build_training_set(self.config(plan), self._split)

    def choose(self, length: int, count: int) -> list[int]:
        """Returns up to `count` of the numbers under `length`, in an order that depends on the seed alone."""
        return np.random.RandomState(derive_seed(self._typed.SEED, "plan")).permutation(length)[:count].tolist()

    def image_sizes(self, dataset: Dataset, count: int = 100) -> list[tuple[int, int]]:
        """Returns the (height, width) of up to `count` of a dataset's images."""
        places = (dataset.locate(index) for index in self.choose(len(dataset), count))
        images = (part.samples[position][0] for part, position in places)
        tones = tones_of(self._typed)
        return [file.size() if (file := as_image_file(each)) else size_of(as_tensor(each, 3, tones)) for each in images]

    @staticmethod
    def are_characters(classes: Sequence[str]) -> bool:
        """Tells whether most classes, and ten or more, are single characters, which a flip would change."""
        return sum(len(name) == 1 for name in classes) >= max(10, len(classes) / 2)

    def probe(
        self, plan: Plan, count: int, adapt: Callable[[Any], nn.Module] | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yields the (predictions, targets) of the plan's model before any training, as evaluators get them.

        It takes up to `count` training images. A model with `fit_head` is fitted to two thirds of them, and the other
        third is predicted, one image at a time. `adapt` may return another model to probe, made from that one.
        """
        cfg = self.config(plan)
        starting, device = StartingWeights(cfg), choose_device(cfg)
        dataset = build_training_set(cfg, self._split)
        adopt_pixel_statistics(cfg, starting)
        settle_range(cfg, dataset.indexes)
        indices = self.choose(len(dataset), count)
        fitted = round(_FITTED_SHARE * len(indices))
        with on_device(device):
            model = load_starting_model(cfg, dataset.vocabulary, starting)
            model = (adapt(model) if adapt else model).to(device).eval()
            if labels := labels_to_fit(model, dataset.classes, starting.model):
                fit_head_on(cfg, model, dataset, sorted(indices[:fitted]), labels)
            make, pixels = BatchMaker(dataset, make_test_mapper(cfg, dataset.task)), pixel_format(cfg, "DATASETS.TRAIN")
            for index in indices[fitted:]:
                batch = make(BatchPlan([index], (cfg.SEED, "plan"), index, 1))
                images, targets = map_tensors(lambda tensor: tensor.to(device), tuple(batch))
                with torch.no_grad():
                    found = predict_batch(
                        dataset.task, model, pixels.apply(images), targets, make_precision(cfg, device)
                    )
                yield found

    def config(self, plan: Plan, overrides: Sequence[str] | None = None) -> Config:
        """Returns the checked config of a plan, under the typed keys or under `overrides`."""
        cfg = get_cfg()
        cfg.merge_from_file(plan.base)
        cfg.merge_from_list([word for key, (value, _) in plan.settings.items() for word in (key, value)])
        cfg.merge_from_list(overrides or self._overrides)
        return resolve_config(cfg)

    @cached_property
    def _split(self) -> Split:
        """The split that MODEL.WEIGHTS have had, which the run's hold-out will respect."""
        return split_of_starting_weights(self._starting, self._typed)
