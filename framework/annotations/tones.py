"""Converts an image's pixels to 8 bits a channel, keeping 16-bit, 32-bit and transparent images legible."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framework.errors import UserError

GREY = 128

_OUTLIERS = 0.0005  # the fraction of pixels ignored at each end of the range, as possibly dead or hot


@dataclass(frozen=True)
class Tones:
    """The settings for converting images to 8 bits a channel.

    Attributes:
        deep_range: the 16-bit or 32-bit values that map to 0 and 255. If it is empty, 0 and 65535 do.
        on_grey: show transparent pixels as grey, not as the colour that happens to be stored under them.
    """

    deep_range: tuple[float, ...] = ()
    on_grey: bool = True

    def convert(self, image: Image.Image, mode: str) -> Image.Image:
        """Returns the image in the Pillow `mode`, such as "RGB" or "L"."""
        if image.mode.startswith(("I", "F")) or (self.deep_range and hasattr(image, "low_bytes")):
            # Pillow's own conversion clips these at 255.
            scaled = Image.fromarray(self._scale_to_uint8(_deep_values(image)))
            if image.mode == "RGBA":
                scaled.putalpha(image.getchannel("A"))
            image = scaled
        if image.mode == "P" or (self.on_grey and image.has_transparency_data):
            image = image.convert("RGBA")
            least, most = image.getchannel("A").getextrema()
            if self.on_grey and least != 255 and most != 0:  # some tools leave the whole channel at 0
                image = Image.alpha_composite(Image.new("RGBA", image.size, (GREY,) * 3), image)
        return image if image.mode == mode else image.convert(mode)

    def _scale_to_uint8(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        if not self.deep_range and (values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535):
            raise UserError(
                "its image has 32-bit pixels, and no training image has. Give their range as INPUT.PIXEL_RANGE, or "
                "save it with 8 or 16 bits."
            )
        low, high = self.deep_range or (0, 65535)
        return np.nan_to_num((values - np.float64(low)) / ((high - low) / 255)).round().clip(0, 255).astype(np.uint8)


def measure_range(images: Iterable[Image.Image]) -> list[float] | None:
    """Returns the lowest and highest values in 16-bit or 32-bit images, ignoring a few outliers in each."""
    bounds = []
    for values in map(_deep_values, images):
        if (values := values[np.isfinite(values)]).size:
            usual = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
            bounds.append(usual if usual[0] < usual[1] else [values.min(), values.max()])
    if not bounds:
        return None
    low, high = float(np.min(bounds)), float(np.max(bounds))
    return [low, high if high > low else low + 1]


def _deep_values(image: Image.Image) -> NDArray[Any]:
    if (low_bytes := getattr(image, "low_bytes", None)) is None:
        return np.asarray(image)
    return np.asarray(image)[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., :3]
