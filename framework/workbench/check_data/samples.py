"""The samples that `check-data` shows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from framework.annotations.ground_truth import GroundTruth, Labels
from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.masks import decode
from framework.annotations.tones import Tones
from framework.config.node import Config
from framework.errors import UserError
from framework.tasks.build import task_of
from framework.workbench.drawing import Mark, Picture, fitted_to_sheet

_SHOWN, _TRIED = 16, 200


def stored_samples(index: Index, tones: Tones) -> list[Picture]:
    """As the files have them."""
    labels = Labels(index) if index.shapes is None else GroundTruth(index)

    def picture(position: int) -> Picture:
        image, name = tones.convert(read_image(index.path(position), index.size(position)), "RGB"), index.name(position)
        if not isinstance(labels, GroundTruth):
            tags = ", ".join(labels.classes[label] for label in labels.labels[index.rows(position)].tolist())
            return Picture(image, f"{tags}  ({Path(name).name})")
        truth = labels.of_image(position, (image.height, image.width))
        marks = [
            Mark(
                label,
                labels.classes[label] + " (crowd)" * bool(truth["iscrowd"][row]),
                np.sort(truth["boxes"][row].reshape(2, 2), 0).ravel().tolist(),
                decode(truth["masks"][row]) if "masks" in truth and truth["masks"][row] else None,
            )
            for row, label in enumerate(truth["labels"].tolist())
        ]
        return Picture(image, Path(name).name, marks)

    return _pictures(picture, _across_classes(index))


def augmented_samples(cfg: Config) -> list[Picture]:
    """As the model gets them in training, but for their normalisation."""
    from framework.data.build import training_pixel_format, training_sample_maker
    from framework.data.datasets.build import build_training_set
    from framework.data.sampler import BatchPlan
    from framework.runtime.seeding import reseed

    dataset = build_training_set(cfg)
    maker, detects = training_sample_maker(cfg, dataset), task_of(cfg).detects
    pixel_format, places = training_pixel_format(cfg), itertools.count()

    def picture(position: int) -> Picture:
        reseed(cfg.SEED, "sample", place := next(places))
        pixels, target = (maker.for_detector if detects else maker.for_classifier)(dataset, position)
        if draws := pixel_format.draws(BatchPlan([position], (cfg.SEED, "sample"), place, 1)):
            pixels = pixel_format.augmented(pixels[None], draws)[0].round().clamp(0, 255).byte()
        values = pixels.permute(1, 2, 0).numpy()
        if pixels.is_floating_point():
            values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
        image, name = (
            Image.fromarray(values[..., :3] if len(pixels) > 2 else values[..., 0]),
            dataset.describe(position),
        )
        if not detects:
            return Picture(image, f"{dataset.classes[int(target)]}  ({Path(name).name})")
        parts = [
            target[key].numpy() if key in target else [None] * len(target["boxes"]) for key in ("masks", "keypoints")
        ]
        objects = zip(target["labels"].tolist(), target["boxes"].tolist(), *parts, strict=True)
        return Picture(image, Path(name).name, [Mark(label, dataset.classes[label], *rest) for label, *rest in objects])

    positions = _across_classes(dataset.indexes[0]) if dataset.indexes else list(range(min(len(dataset), _TRIED)))
    # A few images are shown several times, each time with another augmentation.
    return _pictures(picture, (positions * _SHOWN)[:_TRIED])


def _across_classes(index: Index) -> list[int]:
    """Random images: one of each class in turn, and then those with no objects."""
    random, owners = np.random.RandomState(0), index.owners()
    rows = random.permutation(len(owners))
    rows = rows[np.argsort(index.category_ids[rows], kind="stable")]
    ids = index.category_ids[rows]
    turns = np.arange(len(rows)) - np.searchsorted(ids, ids)
    ordered = owners[rows[np.lexsort((random.rand(len(rows)), turns))]][: 100 * _TRIED]
    return list(dict.fromkeys([*ordered.tolist(), *range(min(len(index), _TRIED))]))[:_TRIED]


def _pictures(draw: Callable[[int], Picture], positions: list[int]) -> list[Picture]:
    """An image that cannot be read is among the report's errors. If none can be, the first one's reason is raised."""

    def readable() -> Iterator[Picture]:
        for position in positions:
            with suppress(UserError):
                yield fitted_to_sheet(draw(position))

    return list(itertools.islice(readable(), _SHOWN)) or [draw(positions[0])]
