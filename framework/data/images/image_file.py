"""The reference to an image file that a dataset may return in place of pixels."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from framework.annotations.image_files import Size, opened, read_image, shown_size
from framework.annotations.packs import Member
from framework.annotations.rasters import Raster


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Names an image that the framework is to decode: from its cache, or at a reduced size, where it can.

    Attributes:
        path: the file, or an image inside a shard.
        recorded_size: the (height, width) in the annotations, if any. The file is checked against it.
    """

    path: Path | Member
    recorded_size: Size | None = None

    def size(self) -> Size:
        """Returns the (height, width) that `open` gives, without decoding the image."""
        if self.recorded_size:
            return self.recorded_size
        with opened(self.path) as header:
            return shown_size(header, None, self.path)

    def open(self) -> Image.Image | Raster:
        """Decodes the whole image, turned as its EXIF tag says. Of one with bands, `numpy.asarray` gives (H, W, C)."""
        return read_image(self.path, self.recorded_size)


def as_image_file(image: Any) -> ImageFile | None:
    """Returns what a dataset gave as an ImageFile, or None if it gave pixels."""
    if isinstance(image, str | os.PathLike):
        return ImageFile(Path(image))
    return image if isinstance(image, ImageFile) else None
