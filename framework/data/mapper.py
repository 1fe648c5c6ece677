"""The mapper: one sample's way from its dataset, through decoding and the transforms, to the task's collate."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor
from torchvision import tv_tensors

from framework.annotations.image_files import DamagedImage
from framework.config.derived import steps_until
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor, size_of
from framework.data.images.decoder import Decoder
from framework.data.images.image_file import ImageFile, as_image_file
from framework.data.transforms.context import TransformContext, use_context
from framework.data.transforms.geometric import resize_sample
from framework.data.transforms.transform import Transform, require_pair
from framework.errors import UserError
from framework.structures import find_leaves
from framework.tasks.collate import Sample
from framework.tasks.task import SampleInfo, Task

if TYPE_CHECKING:
    from framework.data.images.cache import ImageCache

Mode = Literal["train", "test", "predict"]

MOST_SUBSTITUTES = 30  # images that are tried in the place of a damaged one
_NO_TASK = Task()  # prepares nothing


class _Place(NamedTuple):
    step: int
    damaged: list[str]


@dataclass(frozen=True)
class Mapper:
    """Turns a dataset's sample into one that the task can collate.

    Attributes:
        decoder: decodes an image whose target follows it. It applies the first transform too, if that `sets_scale`.
        shrinking_decoder: decodes an image whose target does not follow it, and applies the first transforms too.
        cache: holds one of those decoders' results.
        has_batch_transforms: INPUT.BATCH_TRANSFORMS will move the images later, and leave the targets.
        max_iters: the run's length, or 0 if the samples are not trained on.
        is_stream: it maps one of DATASETS.STREAMS. There, a sample whose target is None passes the task by.
    """

    task: Task
    mode: Mode
    transforms: Sequence[Transform]
    decoder: Decoder
    shrinking_decoder: Decoder
    cache: "ImageCache | None" = None
    has_batch_transforms: bool = False
    max_iters: int = 0
    is_stream: bool = False

    @property
    def keeps_scale(self) -> bool:
        """Whether images are resized by a factor and not to a size, so that one may be very large."""
        return bool(self.decoder.fixed)

    def __call__(self, dataset: Dataset, index: int, step: int = 0, damaged: list[str] | None = None) -> Sample:
        """Maps a sample that is trained on at `step`. `damaged` collects the files that a `draw` had to pass over."""
        return self._finish(*self._load(dataset, index, _Place(step, [] if damaged is None else damaged)))

    def map_image(self, image: Any) -> Sample:
        """Prepares pixels that have no target, for a prediction."""
        image = as_tensor(image, self.decoder.channels, self.decoder.tones)
        info = SampleInfo("predict", size_of(image))
        sample = self.task.before_transforms((image, None), info)
        for transform in self.transforms:
            sample = self.task.apply_transform(transform, sample)
        return self._finish(self.task, sample, info)

    def collate(self, samples: Sequence[Sample], training: bool) -> tuple[Any, Any]:
        """Joins samples that it has mapped into a batch's images and targets."""
        return self.task.collate(samples, training)

    def decoder_for(self, target: Any) -> Decoder:
        """Returns the decoder for an image with this target."""
        task = self._task_for(target)
        is_spatial = task.has_spatial_targets
        if is_spatial is None:  # a task's own `before_transforms` may make it so
            is_spatial = _is_spatial(target) or task.implements("before_transforms")
        return self.decoder if is_spatial else self.shrinking_decoder

    def _task_for(self, target: Any) -> Task:
        return _NO_TASK if target is None and self.is_stream else self.task

    def _load(
        self, dataset: Dataset, index: int, place: _Place, count: int | None = None
    ) -> tuple[Task, Sample, SampleInfo]:
        """Returns a sample after its first `count` transforms, or all, with the task that prepares it."""
        part, position = dataset.locate(index)
        image, target = require_pair(part.samples[position], "the dataset")
        task, done, size = self._task_for(target), 0, None
        if file := as_image_file(image):
            decoder = self.decoder_for(target)
            image, done = self._decode(file, decoder), len(decoder.fixed)
            size = file.size() if done and decoder is self.decoder else None
        image = as_tensor(image, self.decoder.channels, self.decoder.tones)
        info = SampleInfo(self.mode, size or size_of(image), part.samples, position, target, part.label_map)
        if part.label_map is not None and target is not None:
            target = task.relabel(target, part.label_map)
        sample = task.before_transforms((image, target), info)
        if size:  # the decoder has scaled the image, and the target has yet to follow
            sample = task.apply_transform(replace(self.transforms[0], call=_fit_target_to_image), sample)
        if self.has_batch_transforms and _is_spatial(sample[1]):
            raise UserError(BATCH_TRANSFORMS_REFUSED)
        for number, transform in enumerate(self.transforms[done:count], done):
            if transform.until is not None and place.step >= steps_until(transform.until, self.max_iters):
                continue
            if not transform.has_context:
                sample = task.apply_transform(transform, sample)
                continue
            context = TransformContext(dataset=part.samples)
            if self.max_iters:
                draw = functools.partial(self._draw, dataset, index, place, number)
                context = TransformContext(place.step, self.max_iters, True, part.samples, draw)
            with use_context(context):
                sample = task.apply_transform(transform, sample)
        return task, sample, info

    def _draw(self, dataset: Dataset, own_index: int, place: _Place, number: int) -> Sample:
        """Returns a random other sample, in the form in which the transform at `number` gets its own."""
        for _ in range(MOST_SUBSTITUTES):
            index = (own_index + 1 + int(torch.randint(max(len(dataset) - 1, 1), ()))) % len(dataset)
            try:
                task, sample, _ = self._load(dataset, index, place, number)
            except DamagedImage:
                place.damaged.append(dataset.describe(index))
            except UserError as error:
                raise UserError(f"it drew {dataset.describe(index)}, and {error}") from None
            else:
                # The task may convert a target for this transform, as it rasterises a detector's masks.
                return task.apply_transform(replace(self.transforms[number], call=tuple, takes_context=False), sample)
        raise UserError(f"{MOST_SUBSTITUTES} images in a row that it drew are damaged, the last {place.damaged[-1]}.")

    def _decode(self, file: ImageFile, decoder: Decoder) -> Tensor:
        cached = self.cache.image(file) if self.cache and self.cache.decoder is decoder else None
        return decoder(file) if cached is None else cached

    def _finish(self, task: Task, sample: Sample, info: SampleInfo) -> Sample:
        channels = self.decoder.channels
        for view in find_leaves(Tensor, sample[0]):
            if not view.is_floating_point() and len(view) != channels:
                raise UserError(f"its image has {len(view)} channels, but MODEL.PIXEL_MEAN has {channels} values.")
        return task.after_transforms(sample, info)


BATCH_TRANSFORMS_REFUSED = (
    "INPUT.BATCH_TRANSFORMS move only the images: they would leave boxes and masks where they were. "
    "Use INPUT.TRAIN_TRANSFORMS."
)


def _fit_target_to_image(sample: Sample) -> Sample:
    return sample[0], resize_sample(((), sample[1]), *size_of(sample[0]))[1]


def _is_spatial(target: Any) -> bool:
    return bool(find_leaves(tv_tensors.TVTensor, target))
