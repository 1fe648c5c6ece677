"""From an image file to its pixels before anything random, with no more decoding than the transforms need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.transforms import v2

from framework.annotations.image_files import Size, read_image
from framework.annotations.packs import Member
from framework.annotations.tones import Tones
from framework.data.images.convert import pixels_of
from framework.data.transforms.geometric import height_and_width, resize
from framework.data.transforms.photo import CENTER_FRACTION, StretchedCrop, center_crop

_REDUCTIONS = (8, 4, 2)  # what a JPEG's decoder offers
_CROPS = (v2.RandomResizedCrop, StretchedCrop)


@dataclass(frozen=True)
class Decoder:
    """Attributes:
    fixed: the first transforms, as far as they draw no random number. They are applied here.
    shrinker: the transform that comes first, if a JPEG may be decoded at a fraction of its size for it.
    """

    channels: int
    fixed: Sequence[Any] = ()
    shrinker: Any = None
    tones: Tones = field(default_factory=Tones)

    def __call__(self, path: Path | Member, size: Size | None) -> Tensor:
        """uint8 (C, H, W), channels-last in memory. `size` is what the annotations record."""
        image = pixels_of(read_image(path, size, self.reduction), self.channels, self.tones)
        for transform in self.fixed:
            image, _ = transform((image, 0))
        return image.permute(1, 2, 0).contiguous().permute(2, 0, 1)

    def reduction(self, size: Size) -> int:
        """By how much each side can be divided, and still give the first transform a pixel for each of its own."""
        spare = _spare_resolution(self.shrinker, size)
        return next((each for each in _REDUCTIONS if each <= spare), 1)

    @property
    def fixed_size(self) -> Size | None:
        return height_and_width(self.fixed[-1].keywords["input_size"]) if self.fixed else None

    def describe(self) -> str:
        """Decoders with the same description give the same pixels."""
        steps: list[Any] = [*self.fixed, self.shrinker, self.tones]
        return repr([self.channels, *((_function(s).__name__, s.keywords) if _function(s) else s for s in steps)])


def classifier_decoder(transforms: Sequence[Any], channels: int, reduces: bool, tones: Tones) -> Decoder:
    count = next((n for n, each in enumerate(transforms) if _function(each) is None), len(transforms))
    first = transforms[0] if reduces and transforms else None
    return Decoder(channels, transforms[:count], first if count or type(first) in _CROPS else None, tones)


def _function(transform: Any) -> Any:
    function = getattr(transform, "func", None)
    return function if function in (resize, center_crop) else None


def _spare_resolution(transform: Any, size: Size) -> float:
    """The image's pixels to one of the result's, along a side, at the least."""
    if transform is None:
        return 1
    if type(transform) in _CROPS:
        size = (min(size), min(size)) if type(transform) is StretchedCrop else size
        narrowest = min(transform.ratio[0], 1 / transform.ratio[1])
        return min(*size, math.sqrt(transform.scale[0] * math.prod(size) * narrowest)) / max(transform.size)
    wanted = height_and_width(transform.keywords["input_size"])
    fraction = transform.keywords.get("fraction", CENTER_FRACTION) if transform.func is center_crop else 1
    return fraction * min(side / each for side, each in zip(size, wanted, strict=True))
