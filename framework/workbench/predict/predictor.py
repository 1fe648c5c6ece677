"""Predictions for images, from a weight file."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from framework.annotations.image_files import read_image
from framework.annotations.masks import decode
from framework.data.build import evaluation_sample_maker, pixel_format
from framework.data.sampler import batches_of_alike
from framework.distributed.device import choose_device, on_device
from framework.errors import UserError, is_out_of_memory
from framework.evaluation.predicting import classify, find_objects
from framework.solver.build import make_precision
from framework.structures import ImageBatch
from framework.tasks.build import task_of
from framework.tasks.collate import Sample, padded_batch
from framework.tasks.detection.postprocess import Detections
from framework.workbench.trained import PathName, load_trained

Prediction = dict[str, Any]

_TOP_CLASSES = 5
_BATCHES_AHEAD = 4  # among which images of one size are looked for
_MOST_THREADS = 8


class Mask(dict[str, Any]):
    """COCO's RLE, with `size` and `counts`. `numpy.asarray` gives its (H, W) pixels."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return decode(dict(self)).astype(dtype or bool)


class Predictor:
    """A trained model, with the preparation that its run's evaluation gave to images.

    Args:
        weights: a weight file or a checkpoint that a run wrote.
        plugins: the files, folders or modules that register its model, if that is not built in.
        device: as MODEL.DEVICE.
        batch_size: the most images in one pass. By default, the run's TEST.IMS_PER_BATCH.
        overrides: `[KEY, VALUE, ...]`, for the secrets and paths that the weight file has masked.

    Attributes:
        model: the network, in evaluation mode.
        classes, keypoint_names: what its outputs mean.
        task: `classification` or `detection`.
        cfg: its run's config.
    """

    def __init__(
        self,
        weights: PathName,
        plugins: Sequence[PathName] | PathName = (),
        device: torch.device | str = "auto",
        batch_size: int | None = None,
        overrides: Sequence[Any] = (),
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UserError(f"The batch size is at least 1, not {batch_size}.")
        trained = load_trained(weights, plugins, str(device), overrides)
        self.cfg, self.model = trained.cfg, trained.model
        self.classes, self.keypoint_names = trained.vocabulary.classes, trained.vocabulary.keypoints
        self.task = "detection" if task_of(self.cfg).detects else "classification"
        self._batch_size = batch_size or self.cfg.TEST.IMS_PER_BATCH
        self._samples, self._pixels = evaluation_sample_maker(self.cfg), pixel_format(self.cfg, "the Predictor")
        self._precision = make_precision(self.cfg, choose_device(self.cfg))

    def __call__(self, images: Any) -> list[Any]:
        """For each image its predictions, best first; for one image that is in no list, just its own.

        An image is a file's path, a PIL image, a uint8 (H, W, C) array or a uint8 (C, H, W) tensor, in RGB.
        """
        is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 0) in (2, 3)
        results = []
        for result in self._each([images] if is_one else images):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results[0] if is_one else results

    def _each(self, images: Iterable[Any]) -> Iterator[list[Prediction] | UserError]:
        """In order, with the error of an image that cannot be used in its place. Threads prepare those to come."""
        named = (
            (os.fspath(image) if isinstance(image, str | os.PathLike) else f"Image {number}", image)
            for number, image in enumerate(images)
        )
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:

            def start_more() -> list[tuple[str, Future[Any]]]:
                more = itertools.islice(named, self._batch_size * _BATCHES_AHEAD)
                return [(name, pool.submit(self._prepared, name, image)) for name, image in more]

            waiting = start_more()
            while current := waiting:
                waiting = start_more()
                yield from self._in_batches([name for name, _ in current], [each.result() for _, each in current])

    def _in_batches(self, names: list[str], samples: list[Any]) -> list[Any]:
        results = list(samples)
        usable = [place for place, each in enumerate(samples) if not isinstance(each, UserError)]
        for batch in batches_of_alike([samples[place][0].shape for place in usable], self._batch_size):
            places = [usable[number] for number in batch]
            try:
                with on_device(self._precision.device):
                    found: list[Any] = self._predicted([samples[place] for place in places])
            except UserError as error:
                found = [UserError(f"{names[place]}: {error}") for place in places]
            for place, each in zip(places, found, strict=True):
                results[place] = each
        return results

    def _prepared(self, name: str, image: Any) -> Any:
        try:
            if isinstance(image, str | os.PathLike):
                image = read_image(Path(image).expanduser())
            elif isinstance(image, Image.Image):
                image = ImageOps.exif_transpose(image)
            elif isinstance(image, Tensor | np.ndarray) and image.dtype not in (torch.uint8, np.uint8):
                raise UserError(f"it is {image.dtype}. Give uint8 pixels, from 0 to 255: they are normalised for you.")
            elif isinstance(image, Tensor | np.ndarray):  # a transform may work in place
                image = image.to("cpu", copy=True) if isinstance(image, Tensor) else image.copy()
            return self._samples.for_prediction(image, self.task == "detection")
        except UserError as error:
            return error if name in str(error) else UserError(f"{name}: {error}")

    @torch.no_grad()
    def _predicted(self, samples: list[Sample]) -> list[list[Prediction]]:
        pixels = padded_batch([image for image, _ in samples]).to(self._precision.device)
        height, width = pixels.shape[-2:]
        try:
            if self.task == "classification":
                logits, _ = classify(self.model, self._pixels.apply(pixels), None, self._precision)
                return self._likeliest(logits, len(samples))
            images = self._pixels.apply(ImageBatch(pixels, [(height, width)] * len(samples)))
            frames = [frame for _, frame in samples]
            found = find_objects(self.model, images, frames, self._precision, len(self.classes))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UserError(f"Out of memory. Lower the batch size from {self._batch_size}. {error}") from None
            if not self.cfg.INPUT.TEST_TRANSFORMS:
                raise UserError(
                    f"The model fails on an image of {width}x{height} pixels. Its run resized none, so they need the "
                    f"size of those that it was trained on. PyTorch says: {error}"
                ) from None
            raise
        return [self._objects(each) for each in found]

    def _likeliest(self, logits: Any, count: int) -> list[list[Prediction]]:
        if getattr(logits, "shape", None) != (count, len(self.classes)):
            raise UserError(f"In evaluation a classifier returns logits of the shape {(count, len(self.classes))}.")
        if logits.isnan().any():
            raise FloatingPointError("The model's logits are NaN.")
        labels = logits.argsort(dim=1, descending=True, stable=True)[:, :_TOP_CLASSES]
        scores = logits.double().softmax(1).gather(1, labels)
        return [
            [{"label": self.classes[label], "score": score} for label, score in zip(*row, strict=True)]
            for row in zip(labels.tolist(), scores.tolist(), strict=True)
        ]

    def _objects(self, found: Detections) -> list[Prediction]:
        columns = {
            "label": [self.classes[label] for label in found["labels"].tolist()],
            "score": found["scores"].tolist(),
            "box": found["boxes"].double().round(decimals=3).tolist(),
        }
        if "masks" in found:
            columns["mask"] = [Mask(mask) for mask in found["masks"]]
        if "keypoints" in found:
            columns["keypoints"] = found["keypoints"].double().round(decimals=3).tolist()
        objects = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return sorted(objects, key=lambda each: -each["score"])
