"""The mapper: one sample's way from its dataset, through decoding and the transforms, to the task's collate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torchvision import tv_tensors

from framework.data.datasets.joined import Dataset
from framework.data.images.cache import ImageCache
from framework.data.images.convert import as_tensor, size_of
from framework.data.images.decoder import Decoder
from framework.data.images.image_file import ImageFile, as_image_file
from framework.data.transforms.transform import Transform, require_pair
from framework.errors import UserError
from framework.structures import find_leaves
from framework.tasks.collate import Sample
from framework.tasks.task import SampleInfo, Task

Mode = Literal["train", "test", "predict"]


@dataclass(frozen=True)
class Mapper:
    """Turns a dataset's sample into one that the task can collate.

    Attributes:
        decoder: decodes an image whole.
        shrinking_decoder: decodes an image whose target does not follow it, and applies the first transforms too.
        cache: holds one of those decoders' results.
        has_batch_transforms: INPUT.BATCH_TRANSFORMS will move the images later, and leave the targets.
    """

    task: Task
    mode: Mode
    transforms: Sequence[Transform]
    decoder: Decoder
    shrinking_decoder: Decoder
    cache: ImageCache | None = None
    has_batch_transforms: bool = False

    def __call__(self, dataset: Dataset, index: int) -> Sample:
        part, position = dataset.locate(index)
        image, target = require_pair(part.samples[position], "the dataset")
        done = 0
        if file := as_image_file(image):
            decoder = self.decoder_for(target)
            image, done = self._decode(file, decoder), len(decoder.fixed)
        image = as_tensor(image, self.decoder.channels, self.decoder.tones)
        info = SampleInfo(self.mode, size_of(image), part.samples, position, target, part.label_map)
        if part.label_map is not None:
            target = self.task.relabel(target, part.label_map)
        return self._transform((image, target), info, self.transforms[done:])

    def map_image(self, image: Any) -> Sample:
        """Prepares pixels that have no target, for a prediction."""
        image = as_tensor(image, self.decoder.channels, self.decoder.tones)
        return self._transform((image, None), SampleInfo("predict", size_of(image)), self.transforms)

    def decoder_for(self, target: Any) -> Decoder:
        """Returns the decoder for an image with this target."""
        is_spatial = self.task.has_spatial_targets
        if is_spatial is None:  # a task's own `before_transforms` may make it so
            is_spatial = _is_spatial(target) or type(self.task).before_transforms is not Task.before_transforms
        return self.decoder if is_spatial else self.shrinking_decoder

    def _decode(self, file: ImageFile, decoder: Decoder) -> Tensor:
        cached = self.cache.image(file) if self.cache and self.cache.decoder is decoder else None
        return decoder(file) if cached is None else cached

    def _transform(self, sample: Sample, info: SampleInfo, transforms: Sequence[Transform]) -> Sample:
        sample = self.task.before_transforms(sample, info)
        if self.has_batch_transforms and _is_spatial(sample[1]):
            raise UserError(BATCH_TRANSFORMS_REFUSED)
        for transform in transforms:
            sample = self.task.apply_transform(transform, sample)
        channels = self.decoder.channels
        for view in find_leaves(Tensor, sample[0]):
            if not view.is_floating_point() and len(view) != channels:
                raise UserError(f"its image has {len(view)} channels, but MODEL.PIXEL_MEAN has {channels} values.")
        return self.task.after_transforms(sample, info)


BATCH_TRANSFORMS_REFUSED = (
    "INPUT.BATCH_TRANSFORMS move only the images: they would leave boxes and masks where they were. "
    "Use INPUT.TRAIN_TRANSFORMS."
)


def _is_spatial(target: Any) -> bool:
    return bool(find_leaves(tv_tensors.TVTensor, target))
