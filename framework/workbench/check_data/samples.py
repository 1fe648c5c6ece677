"""Draws the samples that `check-data` shows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framework import rle
from framework.annotations.ground_truth import GroundTruth, Labels
from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.masks import polygons_of
from framework.annotations.tones import Tones, picture_of
from framework.config.node import Config
from framework.errors import UserError
from framework.tasks.drawing import draw_records, has_location
from framework.workbench.check_data.sheet import Picture, scale_to_cell

_SHOWN, _ROWS, _TRIED = 16, 4, 200


def draw_stored_samples(index: Index, tones: Tones) -> list[Picture]:
    """Draws images with their annotations as the files have them."""
    labels = Labels(index) if index.shapes is None else GroundTruth(index)
    places = itertools.count()

    def picture(position: int) -> Picture:
        decoded = read_image(index.path(position), index.size(position), reads_bands=tones.reads_bands)
        pixels = tones.pixels(decoded, 3) if tones.band_ranges else np.asarray(tones.convert(decoded, "RGB"))
        image, name = _show_bands(pixels, index.name(position), next(places))
        if not isinstance(labels, GroundTruth):
            tags = ", ".join(labels.classes[label] for label in labels.labels[index.rows(position)].tolist())
            return Picture(draw_records(image, [], [], scale_to_cell(image)), f"{tags}  ({name})")
        truth = labels.of_image(position, (image.height, image.width))
        masks = labels.packed_masks(position)
        records = [
            {
                "label": labels.classes[label],
                "text": labels.classes[label] + (" (crowd)" if truth["iscrowd"][row] else ""),
                "box": np.sort(truth["boxes"][row].reshape(2, 2), 0).ravel().tolist(),
                "mask": rle.decode(truth["masks"][row]) if "masks" in truth and truth["masks"][row] else None,
                "corners": _four_corners(masks[row]) if masks else None,
            }
            for row, label in enumerate(truth["labels"].tolist())
        ]
        return Picture(draw_records(image, records, labels.classes, scale_to_cell(image)), name)

    return _draw_readable(picture, _sample_across_classes(index))


def _four_corners(mask: bytes) -> list[tuple[float, float]] | None:
    """Returns the points of a mask that is one polygon with four corners, as an oriented box is."""
    parts = polygons_of(mask)
    points = list(dict.fromkeys(zip(parts[0][::2], parts[0][1::2], strict=True))) if len(parts) == 1 else []
    return points if len(points) == 4 else None


def draw_augmented_samples(cfg: Config) -> list[Picture]:
    """Draws images and targets as the model gets them in training, except that they are not normalised."""
    from framework.data.build import make_training_mapper, training_pixel_format
    from framework.data.datasets.build import build_training_set
    from framework.data.sampler import BatchPlan
    from framework.runtime.seeding import reseed

    dataset = build_training_set(cfg)
    mapper, task = make_training_mapper(cfg, dataset), dataset.task
    pixel_format, places = training_pixel_format(cfg, task), itertools.count()

    def picture(position: int) -> Picture:
        reseed(cfg.SEED, "sample", place := next(places))
        pixels, target = mapper(dataset, position)
        if isinstance(pixels, tuple | list):  # of several views, the first
            pixels = pixels[0]
        if draws := pixel_format.draws(BatchPlan([position], (cfg.SEED, "sample"), place, 1)):
            pixels = pixel_format.augment(pixels[None], draws)[0].round().clamp(0, 255).byte()
        values = pixels.permute(1, 2, 0).numpy()
        if pixels.is_floating_point():
            values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
        image, name = _show_bands(values, dataset.describe(position), place)
        records = task.target_to_records(target)
        tags = ", ".join(record["label"] for record in records if "label" in record and not has_location(record))
        return Picture(task.draw(image, records, scale_to_cell(image), 0.0), f"{tags}  ({name})" if tags else name)

    positions = (
        _sample_across_classes(dataset.indexes[0]) if dataset.indexes else list(range(min(len(dataset), _TRIED)))
    )
    # A few images are shown several times, each time with another augmentation.
    return _draw_readable(picture, (positions * _SHOWN)[:_TRIED])


def _show_bands(pixels: NDArray[np.uint8], file: str, place: int) -> tuple[Image.Image, str]:
    """Returns a picture of (H, W, C), and its name. Of more than three bands, each row of the sheet shows others."""
    if (bands := pixels.shape[2]) <= 3:
        return picture_of(pixels), Path(file).name
    starts = np.linspace(0, bands - 3, min(-(-bands // 3), _ROWS)).round().astype(int)
    first = starts[place * _ROWS // _SHOWN % len(starts)]
    return picture_of(pixels[..., first : first + 3]), f"{Path(file).name}, bands {first + 1}-{first + 3}"


def _sample_across_classes(index: Index) -> list[int]:
    """Returns random images' positions: one of each class in turn, and then those with no objects."""
    random, owners = np.random.RandomState(0), index.owners()
    rows = random.permutation(len(owners))
    rows = rows[np.argsort(index.category_ids[rows], kind="stable")]
    ids = index.category_ids[rows]
    turns = np.arange(len(rows)) - np.searchsorted(ids, ids)
    ordered = owners[rows[np.lexsort((random.rand(len(rows)), turns))]][: 100 * _TRIED]
    return list(dict.fromkeys([*ordered.tolist(), *range(min(len(index), _TRIED))]))[:_TRIED]


def _draw_readable(draw: Callable[[int], Picture], positions: list[int]) -> list[Picture]:
    """Skips images that cannot be read, which the report lists. If none can be, it raises the first one's error."""

    def readable() -> Iterator[Picture]:
        for position in positions:
            with suppress(UserError):
                yield draw(position)

    return list(itertools.islice(readable(), _SHOWN)) or [draw(positions[0])]
