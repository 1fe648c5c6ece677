"""Decoding an image file, with no more work than the transforms need."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torchvision.transforms import v2

from framework.annotations.image_files import Size, read_image
from framework.annotations.tones import Tones
from framework.data.images.convert import pixels_of
from framework.data.images.image_file import ImageFile
from framework.data.transforms.transform import Transform

_REDUCTIONS = (8, 4, 2)  # what a JPEG's decoder offers


@dataclass(frozen=True)
class Decoder:
    """Turns a file into pixels. Its results are what the image cache holds.

    Attributes:
        fixed: the first transforms, as far as they are `deterministic`. They are applied here.
        first: the first transform, if a JPEG may be decoded at a fraction of its size for it.
    """

    channels: int
    tones: Tones = field(default_factory=Tones)
    fixed: Sequence[Transform] = ()
    first: Transform | None = None

    def __call__(self, file: ImageFile) -> Tensor:
        """Returns uint8 (C, H, W), channels-last in memory."""
        decoded = read_image(file.path, file.recorded_size, self.reduction, self.tones.reads_bands)
        image = pixels_of(decoded, self.channels, self.tones)
        for transform in self.fixed:
            image, _ = transform.call((image, None))
        return image.permute(1, 2, 0).contiguous().permute(2, 0, 1)

    def for_transforms(self, transforms: Sequence[Transform], reduces: bool) -> "Decoder":
        """Returns a decoder for images whose targets do not follow them, so that it may shrink them early."""
        transforms = list(itertools.takewhile(lambda each: each.is_steady, transforms))
        count = next((n for n, each in enumerate(transforms) if not each.options["deterministic"]), len(transforms))
        first = transforms[0] if reduces and transforms and _spare_resolution(transforms[0], (1, 1)) else None
        return Decoder(self.channels, self.tones, transforms[:count], first)

    def reduction(self, size: Size) -> int:
        """Returns by how much each side can be divided, and still give the first transform all that it uses."""
        spare = _spare_resolution(self.first, size) if self.first else 1
        return next((each for each in _REDUCTIONS if each <= spare), 1)

    def describe(self) -> str:
        """Returns a text that is the same for decoders that give the same pixels."""
        steps = [each and each.describe() for each in (*self.fixed, self.first)]
        return repr([self.channels, self.tones, *steps])


def _spare_resolution(transform: Transform, size: Size) -> float:
    """Returns how many of the image's pixels go to one of the result's, along a side. 0 means that it is unknown."""
    if declared := transform.options["spare_resolution"]:
        return declared(size, **transform.arguments)
    return crop_resolution(transform.call, size) if type(transform.call) is v2.RandomResizedCrop else 0


def crop_resolution(crop: v2.RandomResizedCrop, size: Size) -> float:
    """Returns the spare resolution of the smallest part that a random resized crop can take."""
    narrowest = min(crop.ratio[0], 1 / crop.ratio[1])
    return min(*size, math.sqrt(crop.scale[0] * math.prod(size) * narrowest)) / max(crop.size)
