"""One sample's way from its dataset through the transforms, for each task."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from framework.annotations.boxes import from_corners
from framework.annotations.ground_truth import Truth
from framework.annotations.masks import encode, rle_area
from framework.data import inverse_transform as frames
from framework.data.datasets.joined import Dataset
from framework.data.images.cache import ImageCache
from framework.data.images.convert import as_tensor
from framework.data.images.decoder import Decoder
from framework.errors import UserError
from framework.tasks.collate import Sample
from framework.tasks.detection import targets as objects


@dataclass(frozen=True)
class SampleMaker:
    """`needs` are the keys beyond boxes and labels that a detector's targets must have.

    `take_outlines` says of each transform whether it can move masks that are not rasterised yet.
    The images of a dataset that has an index come from `cache`, or else from `decoder`, which give the same pixels.
    """

    transforms: Sequence[Callable[[Sample], Any]]
    decoder: Decoder
    needs: Sequence[str] = ()
    flip_pairs: Sequence[tuple[int, int]] = ()
    take_outlines: Sequence[bool] = ()
    cache: ImageCache | None = None

    @property
    def channels(self) -> int:
        return self.decoder.channels

    def for_classifier(self, dataset: Dataset, index: int) -> Sample:
        done = len(self.decoder.fixed) if dataset.file(index) else 0
        return self._labelled(self._loaded(dataset, index), done)

    def for_detector(self, dataset: Dataset, index: int) -> Sample:
        image, target = self._loaded(dataset, index)
        per_object = dataset.per_object_fields(index)
        target = self._with_needs(objects.for_transforms(target, _size(image), per_object))
        image, target = self._transformed(image, target)
        return self._finished(image, objects.for_model(target, _size(image), self.flip_pairs, per_object))

    def for_detector_test(self, dataset: Dataset, index: int) -> Sample:
        """The target stays in the image's own pixels."""
        if truth := dataset.truth(index):
            decoded = self._decoded(dataset, index)
            image: Tensor = self._loaded(dataset, index)[0] if decoded is None else self._as_tensor(decoded)
        else:
            image, target = self._loaded(dataset, index)
            truth = _truth(self._with_needs(objects.checked(target, _size(image))), index, _size(image))
        image, frame = self._framed(image)
        return image, frames.FramedTruth(frame, truth)

    def for_prediction(self, image: Any, detects: bool) -> Sample:
        """As a test image is prepared. A detector's comes with its frame."""
        image = self._as_tensor(image)
        return self._framed(image) if detects else self._labelled((image, 0))

    def _as_tensor(self, image: Any) -> Tensor:
        return as_tensor(image, self.channels, self.decoder.tones)

    def _loaded(self, dataset: Dataset, index: int) -> Sample:
        image = self._decoded(dataset, index)
        return self._pair(dataset[index] if image is None else (image, dataset.target(index)), "the dataset")

    def _decoded(self, dataset: Dataset, index: int) -> Tensor | None:
        if self.cache and (image := self.cache.image(index)) is not None:
            return image
        source = dataset.file(index)
        return None if source is None else self.decoder(*source)

    def _labelled(self, sample: Sample, done: int = 0) -> Sample:
        for transform in self.transforms[done:]:
            sample = self._pair(transform(sample), "a transform")
        return self._finished(*sample)

    def _framed(self, image: Tensor) -> Sample:
        size = _size(image)
        image, probe = self._transformed(image, frames.probe(size))
        return self._finished(image, frames.frame_of(probe, size))

    def _transformed(self, image: Tensor, target: objects.Target) -> Sample:
        for transform, takes_outlines in itertools.zip_longest(self.transforms, self.take_outlines):
            size, target = _size(image), target if takes_outlines else objects.rasterise_masks(target)
            image, after = self._pair(transform((image, dict(target))), "a transform")
            target = objects.after_transform(target, after, size, _size(image))
        return image, target

    def _with_needs(self, target: objects.Target) -> objects.Target:
        for key in self.needs:
            if key not in target:
                raise UserError(f"its target has no `{key}`, which the model needs.")
        return target

    def _pair(self, sample: Any, source: str) -> Sample:
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UserError(f"{source} returned a {type(sample).__name__}, not a pair (image, target).")
        return self._as_tensor(sample[0]), sample[1]

    def _finished(self, image: Tensor, target: Any) -> Sample:
        if not image.is_floating_point() and len(image) != self.channels:
            raise UserError(f"its image has {len(image)} channels, but MODEL.PIXEL_MEAN has {self.channels} values.")
        return image, target


def _size(image: Tensor) -> objects.Size:
    return image.shape[-2], image.shape[-1]


def _truth(target: objects.Target, index: int, size: objects.Size) -> Truth:
    """What a dataset that has no index says of an image, with the rest filled in."""
    truth = {key: value.numpy() if isinstance(value, Tensor) else value for key, value in target.items()}
    corners = truth["boxes"].astype(np.float64)
    truth["bbox"] = from_corners(corners)
    areas = truth["bbox"][:, 2:].prod(1)
    if "masks" in truth:
        truth["masks"] = [encode(mask) if mask.any() else None for mask in truth["masks"]]
        areas = [rle_area(mask) if mask else area for mask, area in zip(truth["masks"], areas, strict=True)]
    return truth | {
        "image_id": np.asarray(truth.get("image_id", index)).item(),
        "size": size,
        "area": np.asarray(truth.get("area", areas), dtype=np.float64),
        **{key: np.asarray(truth.get(key, [False] * len(corners)), dtype=bool) for key in ("iscrowd", "difficult")},
    }
