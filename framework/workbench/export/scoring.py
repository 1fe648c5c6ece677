"""Scores and times exported files on a dataset."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.data.build import make_test_mapper, pixel_format
from framework.data.sampler import batches_of_alike
from framework.errors import UserError
from framework.evaluation.build import build_evaluation
from framework.evaluation.predict import predict_batch
from framework.evaluation.summary import Results
from framework.exported.model import ExportedModel, fill_batch, sparing_cores
from framework.resolve import resolve_config
from framework.runtime.log import muted
from framework.structures import find_leaves, map_tensors
from framework.workbench.trained import Trained

_TRAINING_IMAGES, _CLASSIFIED_IMAGES = 128, 512  # an image gives a classifier one result, and a detector many
_CALIBRATION_IMAGES = 128
_TIMED_CALLS = 15


class Scorer:
    """Holds a dataset's validation split, and a sample of its training images under the test transforms.

    `folder` takes the files that evaluators write.

    Attributes:
        metric: the name of the result that counts: TEST.BEST_METRIC, or else the first.
    """

    def __init__(self, trained: Trained, data: Path, folder: Path) -> None:
        cfg = trained.cfg.thawed()
        cfg.merge_from_list(["DATASETS.ROOT", str(data), "DATALOADER.NUM_WORKERS", 0, "DATALOADER.CACHE", False])
        cfg.HOOKS, cfg.OUTPUT_DIR = [], str(folder)
        if not (cfg.DATASETS.TRAIN and cfg.DATASETS.TEST):
            raise UserError("--int8 needs DATASETS.TRAIN and DATASETS.TEST. Set them, or name a recipe with --config.")
        cfg, vocabulary = resolve_config(cfg), trained.task.vocabulary
        self._validation, _ = build_evaluation(cfg, vocabulary, folder, trained.split)
        cfg = cfg.thawed()
        cfg.DATASETS.TEST = [{"NAME": each.NAME, "ARGS": each.ARGS.to_dict()} for each in cfg.DATASETS.TRAIN[:1]]
        with muted():
            (self._training,) = build_evaluation(cfg, vocabulary, folder, trained.split)[0].sets
        best, names = cfg.TEST.BEST_METRIC, self._validation.metric_names()
        is_scored = not best or names is None or best in names  # and not a hook's result, such as a loss
        self.metric = best if best and is_scored else self._validation.first_metric()
        self._mode, self._pixels = cfg.TEST.BEST_MODE if is_scored else None, pixel_format(cfg, "DATASETS.TRAIN")

        dataset, task = self._training.dataset, self._training.dataset.task
        most = _CLASSIFIED_IMAGES if task.export_rows == "batch" else _TRAINING_IMAGES
        mapper, chosen = make_test_mapper(cfg, task), np.random.default_rng(0).permutation(len(dataset))[:most]
        self._samples = [mapper(dataset, index) for index in chosen.tolist()]
        self._batch_size = cfg.TEST.IMS_PER_BATCH

    def calibration_inputs(self, model: ExportedModel) -> Iterator[Tensor]:
        """Yields the graph's input for each of some training images."""
        for sample in self._samples[:_CALIBRATION_IMAGES]:
            (pixels,) = model.inputs(self._collate([sample])[0])
            yield fill_batch(pixels, model.file.shape[0] or 1)

    @torch.no_grad()
    def on_training(self, model: ExportedModel) -> float:
        """Returns the score on the sample of training images."""
        evaluators, task = self._training.make_evaluators(), self._training.dataset.task
        shapes = [map_tensors(Tensor.size, image) for image, _ in self._samples]
        with muted(), sparing_cores(model):
            for places in batches_of_alike(shapes, self._batch_size):
                batch = self._collate([self._samples[place] for place in places])
                predicted = predict_batch(task, model, *batch, self._validation.precision)
                for evaluator in evaluators:
                    evaluator.process(*predicted)
            results = {name: value for each in evaluators for name, value in each.compute().items()}
        return self._pick(results, self.metric if self.metric in results else self.metric.partition("/")[2])

    def squared_error(self, original: ExportedModel, other: ExportedModel) -> float:
        """Returns how far two models' outputs are apart on the calibration images. They need the same shapes."""
        total = 0.0
        with sparing_cores(original):
            for sample in self._samples[:_CALIBRATION_IMAGES]:
                images = self._collate([sample])[0]
                pairs = zip(*(find_leaves(Tensor, model(images)) for model in (original, other)), strict=True)
                total += sum(float((first.double() - second.double()).square().sum()) for first, second in pairs)
        return total

    def on_validation(self, model: nn.Module) -> float:
        """Returns the score on the whole validation split."""
        with muted(), sparing_cores(model):
            results = self._validation(model)
        self.metric = self.metric or next(iter(results), "")
        return self._pick(results, self.metric)

    def loss(self, before: float, after: float) -> float:
        """Returns by how much the score `after` is worse."""
        if not (mode := self._mode or self._validation.directions().get(self.metric)):
            raise UserError(f"Nothing says whether lower or higher is better for {self.metric}. Set TEST.BEST_MODE.")
        return before - after if mode == "max" else after - before

    def milliseconds(self, model: ExportedModel) -> float:
        """Returns the median time of a call with one image, or with a full batch where the file fixes that."""
        images, times = self.example(), []
        for _ in range(_TIMED_CALLS):
            started = time.perf_counter()
            model(images)
            times.append(time.perf_counter() - started)
        return statistics.median(times) * 1000

    def example(self) -> Any:
        """Returns a batch of one training image, as a model takes it."""
        return self._collate(self._samples[:1])[0]

    def close(self) -> None:
        self._training.loader.close()
        self._validation.close()

    def _collate(self, samples: list[Any]) -> tuple[Any, Any]:
        images, targets = self._training.dataset.task.collate(samples, False)
        return self._pixels.apply(images), targets

    def _pick(self, results: Results, name: str) -> float:
        if (value := results.get(name)) is None:
            raise UserError(f"--data gives no result {self.metric!r}. Both its splits need labelled images.")
        return float(value)
