"""The `Predictor`, which runs a trained model on images."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from framework import rle
from framework.annotations.image_files import opened, read_image, shown_size
from framework.annotations.tones import Tones
from framework.data.augmented_mapper import with_input_size
from framework.data.build import make_predicting_mapper, pixel_format
from framework.data.images.convert import as_tensor, raster_of, size_of
from framework.data.sampler import batches_of_alike
from framework.distributed.device import choose_device, on_device
from framework.errors import UserError, is_out_of_memory
from framework.evaluation.predict import predict_batch
from framework.exported.model import sparing_cores
from framework.runtime.log import progress_bar
from framework.solver.build import make_precision
from framework.structures import map_tensors
from framework.tasks.collate import Sample
from framework.tasks.commands import Record
from framework.workbench.predict.sizes import ShrinkingCheck, check_sizes
from framework.workbench.predict.tiles import check_tile_count, cut_tile, plan_tiles
from framework.workbench.trained import PathName, load_trained

_BATCHES_AHEAD = 4  # images of one size are looked for among this many batches
_MOST_THREADS = 8


class Mask(dict[str, Any]):
    """A mask as COCO's RLE, with `size` and `counts`. `numpy.asarray` gives its (H, W) pixels."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return rle.decode(dict(self)).astype(dtype or bool)


class Predictor:
    """Runs a trained model on images, which it prepares as its run's evaluation did.

    Args:
        weights: a weight file or a checkpoint that a run wrote, a .onnx file that `export` wrote, or one of
            transformers' detectors as `hf://owner/repo` or a folder.
        plugins: the files, folders or modules that register its model, if that is not built in.
        device: as MODEL.DEVICE.
        batch_size: the most images in one pass. By default, the run's TEST.IMS_PER_BATCH.
        overrides: `[KEY, VALUE, ...]`, for the secrets and paths that the weight file has masked.
        threshold: the lowest score that counts. By default it is the one that the run's evaluation found best, or 0.5.
            A multi-label classifier gives only the classes that reach it. A detector gives all that it finds.
        config: a recipe or a config file, for weights that carry no config.
        size: the short side, in pixels, to which images are resized in place of the run's.
        tile: cuts each image into overlapping squares of that many pixels, and merges their predictions.
        runtime: the registered runtime that runs a .onnx file: `onnxruntime`, which is the default, or `openvino`.

    Attributes:
        model: the network, in evaluation mode.
        classes, keypoint_names: the names of its classes and keypoints.
        task: the name of its task, such as `classification` or `detection`.
        cfg: its run's config.
        threshold: the lowest score that counts.
        operating_point: the `threshold` that evaluation found best, with its `precision` and `recall`, if it is known.
    """

    def __init__(
        self,
        weights: PathName,
        plugins: Sequence[PathName] | PathName = (),
        device: torch.device | str = "auto",
        batch_size: int | None = None,
        overrides: Sequence[Any] = (),
        threshold: float | None = None,
        config: PathName | None = None,
        size: int | None = None,
        tile: int | None = None,
        runtime: str | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UserError(f"The batch size is at least 1, not {batch_size}.")
        check_sizes(size, tile)
        batch = ["TEST.IMS_PER_BATCH", batch_size] if batch_size else []
        trained = load_trained(weights, plugins, str(device), [*overrides, *batch], config, runtime)
        trained.task.require("to_records", "predicting")
        if tile:
            trained.task.require("merge_tiles", "predicting in tiles")
        self.cfg = with_input_size(trained.cfg, size, "--size") if size else trained.cfg
        self.model, self._task, self._tile = trained.model, trained.task, tile
        self.operating_point = dict(trained.operating_point)
        self.threshold = self.operating_point.get("threshold", 0.5) if threshold is None else threshold
        self._task.prepare_to_predict(self.model, self.threshold, overrides[::2])
        self._shrinking = ShrinkingCheck(trained) if not tile and self._task.implements("merge_tiles") else None
        self.task, self.classes = self._task.name, self._task.classes
        self.keypoint_names = self._task.vocabulary.keypoints
        self._before_batch: Callable[[], None] = lambda: None  # where a command acts on a signal
        self._mapper = make_predicting_mapper(self.cfg, self._task, "predict")
        # An image that keeps its scale may be very large, and its task then makes batches of its parts.
        is_large = self._mapper.keeps_scale and not tile
        self._batch_size = 1 if is_large else self.cfg.TEST.IMS_PER_BATCH
        self._pixels = pixel_format(self.cfg, "the Predictor")
        self._precision = make_precision(self.cfg, choose_device(self.cfg))

    def __call__(self, images: Any) -> list[Any]:
        """Returns a list of predictions for each image, best first. For a single image, just that list.

        An image is a file's path, a PIL image, a uint8 (H, W, C) array or a uint8 (C, H, W) tensor, in RGB.
        A model of bands takes arrays and tensors of any type, with the values that its files would have.
        """
        is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 0) in (2, 3)
        results = []
        for result in self._predict_each([images] if is_one else images):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results[0] if is_one else results

    def _predict_each(self, images: Iterable[Any]) -> Iterator[list[Record] | UserError]:
        """Yields each image's records, or its error if it cannot be used."""
        return self._predict_named(
            (os.fspath(image) if isinstance(image, str | os.PathLike) else f"Image {number}", image)
            for number, image in enumerate(images)
        )

    def _predict_named(self, named: Iterator[tuple[str, Any]]) -> Iterator[list[Record] | UserError]:
        if self._tile:
            return (self._predict_tiled(name, image, self._tile) for name, image in named)
        return self._predict_whole(named)

    def _predict_tiled(self, name: str, image: Any, side: int) -> list[Record] | UserError:
        """Holds one image, and a few batches of its tiles at a time."""
        try:
            if isinstance(image, str | os.PathLike):
                with opened(Path(image).expanduser()) as header:
                    size = shown_size(header, None, image)
                check_tile_count(size, side)  # before the decoding, which may take minutes
            pixels = self._read(image)
            tiles = plan_tiles(size_of(pixels), side)
        except UserError as error:
            return _with_name(name, error)
        results = self._predict_whole((name, cut_tile(pixels, tile)) for tile in tiles)
        with progress_bar("Tiles", len(tiles), unit="tile") as bar:
            for number, records in enumerate(results):
                if isinstance(records, UserError):
                    return records
                tiles[number] = tiles[number]._replace(records=records)
                bar.update()
        return list(map(_encode_mask, self._task.merge_tiles(tiles, size_of(pixels))))

    def _predict_whole(self, named: Iterator[tuple[str, Any]]) -> Iterator[list[Record] | UserError]:
        """Predicts in batches, while threads prepare the next images."""
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool, sparing_cores(self.model):

            def start_more() -> list[tuple[str, Future[Any]]]:
                more = itertools.islice(named, self._batch_size * _BATCHES_AHEAD)
                return [(name, pool.submit(self._prepare, name, image)) for name, image in more]

            waiting = start_more()
            while current := waiting:
                waiting = start_more()
                yield from self._predict_in_batches(
                    [name for name, _ in current], [each.result() for _, each in current]
                )

    def _predict_in_batches(self, names: list[str], samples: list[Any]) -> list[Any]:
        results = list(samples)
        usable = [place for place, each in enumerate(samples) if not isinstance(each, UserError)]
        shapes = [map_tensors(Tensor.size, samples[place][0]) for place in usable]
        for batch in batches_of_alike(shapes, self._batch_size):
            self._before_batch()
            places = [usable[number] for number in batch]
            try:
                with on_device(self._precision.device):
                    found: list[Any] = self._predict_batch([samples[place] for place in places])
            except UserError as error:
                found = [UserError(f"{names[place]}: {error}") for place in places]
            for place, each in zip(places, found, strict=True):
                results[place] = each
        return results

    def _read(self, image: Any) -> Any:
        """Returns an image as the (C, H, W) pixels that the test transforms take."""
        decoder = self._mapper.decoder
        return as_tensor(_load(image, decoder.tones), decoder.channels, decoder.tones)

    def _prepare(self, name: str, image: Any) -> Any:
        try:
            pixels = self._read(image)
            sample = self._mapper.map_image(pixels)
        except UserError as error:
            return _with_name(name, error)
        if self._shrinking:
            self._shrinking.check(name, size_of(pixels), size_of(sample[0]))
        return sample

    @torch.no_grad()
    def _predict_batch(self, samples: list[Sample]) -> list[list[Record]]:
        batch = self._mapper.collate(samples, False)
        images, targets = map_tensors(lambda tensor: tensor.to(self._precision.device), batch)
        try:
            predictions, _ = predict_batch(self._task, self.model, self._pixels.apply(images), targets, self._precision)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                size = self.cfg.TEST.IMS_PER_BATCH
                raise UserError(f"Out of memory. Lower the batch size from {size}. {error}") from None
            if not self.cfg.INPUT.TEST_TRANSFORMS:
                height, width = size_of(samples[0][0])
                raise UserError(
                    f"The model fails on an image of {width}x{height} pixels. Its run resized none, so they need the "
                    f"size of those that it was trained on. PyTorch says: {error}"
                ) from None
            raise
        records = self._task.to_records(predictions, self.threshold)
        if len(records) != len(samples):
            raise UserError(f"The model returns {len(records)} predictions for a batch of {len(samples)} images.")
        return [[_encode_mask(record) for record in of_image] for of_image in records]


def _load(image: Any, tones: Tones) -> Any:
    """Returns an image as it is shown, and never the caller's own pixels: a transform may work in place."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image).expanduser(), reads_bands=tones.reads_bands)
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    if not isinstance(image, Tensor | np.ndarray):
        return image
    if tones.band_ranges:
        return raster_of(image, len(tones.band_ranges))
    if image.dtype not in (torch.uint8, np.uint8):
        raise UserError(f"it is {image.dtype}. Give uint8 pixels, from 0 to 255: they are normalised for you.")
    return image.to("cpu", copy=True) if isinstance(image, Tensor) else image.copy()


def _with_name(name: str, error: UserError) -> UserError:
    return error if name in str(error) else UserError(f"{name}: {error}")


def _encode_mask(record: Record) -> Record:
    if (mask := record.get("mask")) is None:
        return record
    return record | {"mask": Mask(mask if isinstance(mask, dict) else rle.encode(np.asfortranarray(mask, np.uint8)))}
