"""Converts an image's pixels to 8 bits a channel, keeping bands and 16-bit, 32-bit and transparent images legible."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framework.annotations.rasters import Raster
from framework.errors import UserError

GREY = 128

_OUTLIERS = 0.0005  # the fraction of pixels ignored at each end of the range, as possibly dead or hot


@dataclass(frozen=True)
class Tones:
    """The settings for converting images to 8 bits a channel.

    Attributes:
        deep_range: the 16-bit or 32-bit values that map to 0 and 255. If it is empty, 0 and 65535 do.
        on_grey: show transparent pixels as grey, not as the colour that happens to be stored under them.
        band_ranges: for a model that takes bands, the values of each that map to 0 and 255.
        alpha_is_band: an alpha channel is one of those bands.
        reads_bands: files are read with all their bands. Otherwise they are read as far as Pillow reads them.
    """

    deep_range: tuple[float, ...] = ()
    on_grey: bool = True
    band_ranges: tuple[tuple[float, ...], ...] = ()
    alpha_is_band: bool = False
    reads_bands: bool = True

    def pixels(self, image: Image.Image | Raster, channels: int) -> NDArray[np.uint8]:
        """Returns (H, W, C) for a model of that many `channels`. It refuses an image whose bands do not fit."""
        if not (self.band_ranges or isinstance(image, Raster)):
            return np.atleast_3d(np.array(self.convert(image, "L" if channels == 1 else "RGB")))
        raster = _as_raster(image)
        count = len(self._band_channels(raster))
        ranges = self.band_ranges or ((self.deep_range,) * channels if self.deep_range else ())
        if count != len(ranges):
            raise UserError(f"its image {self.describe_mismatch(count)}")
        return _scale_bands(self.bands(raster), ranges)

    def describe_mismatch(self, count: int) -> str:
        """Returns the end of a message about an image with `count` bands, which the model does not take."""
        has = f"has {count} band{'s' if count > 1 else ''}"
        if self.band_ranges:
            return f"{has}, but the model takes {len(self.band_ranges)}, one for each of INPUT.BAND_RANGES."
        return (
            f"{has}, but the model takes grey or colour images. A model takes bands if its training images have them, "
            "or if INPUT.BAND_RANGES gives their ranges. To read only a TIFF's first page and its colours, set that "
            "key to []."
        )

    def bands(self, image: Image.Image | Raster) -> Iterator[NDArray[np.float64]]:
        """Yields each band as (H, W), with NaN where it has no data or is wholly transparent."""
        raster = _as_raster(image)
        is_clear = None
        if raster.alpha is not None and self.on_grey:
            is_clear = raster.values[..., raster.alpha] == 0
        for channel in self._band_channels(raster):
            values = raster.band(channel)
            if is_clear is not None and not is_clear.all():  # some tools leave the whole channel at 0
                values[is_clear] = np.nan
            yield values

    def _band_channels(self, raster: Raster) -> list[int]:
        return [each for each in range(raster.values.shape[2]) if each != raster.alpha or self.alpha_is_band]

    def convert(self, image: Image.Image | Raster, mode: str) -> Image.Image:
        """Returns the image in the Pillow `mode`, such as "RGB" or "L". Of bands, it shows the first three."""
        if isinstance(image, Raster) or (self.band_ranges and hasattr(image, "low_bytes")):
            shown = list(itertools.islice(self.bands(image), 3))
            ranges = self.band_ranges if len(self.band_ranges) >= len(shown) else _measure_bands([shown])
            image = picture_of(_scale_bands(shown, ranges))
        elif image.mode.startswith(("I", "F")) or (self.deep_range and hasattr(image, "low_bytes")):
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
        return _scale(values, *self.deep_range or (0, 65535))

    def measure_bands(self, images: Iterable[Image.Image | Raster]) -> list[list[float]]:
        """Returns each band's lowest and highest values, ignoring a few outliers in each image."""
        return _measure_bands(map(self.bands, images))


def picture_of(pixels: NDArray[np.uint8]) -> Image.Image:
    """Returns the first three channels of (H, W, C) as RGB. Two are red and green, and one is grey."""
    if pixels.shape[2] == 2:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] > 1 else pixels[..., 0]).convert("RGB")


def measure_range(images: Iterable[Image.Image]) -> list[float] | None:
    """Returns the lowest and highest values in 16-bit or 32-bit images, ignoring a few outliers in each."""
    return _span([_usual_range(_deep_values(image)) for image in images])


def _measure_bands(images: Iterable[Iterable[NDArray[Any]]]) -> list[list[float]]:
    by_image = [list(map(_usual_range, bands)) for bands in images]
    return [_span(of_band) or [0.0, 1.0] for of_band in itertools.zip_longest(*by_image, fillvalue=())]


def _usual_range(values: NDArray[Any]) -> Sequence[float]:
    """Returns the ends of the finite values without their outliers, or nothing if there are no such values."""
    if not (values := values[np.isfinite(values)]).size:
        return ()
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    return (low, high) if low < high else (values.min(), values.max())


def _span(ranges: Iterable[Sequence[float]]) -> list[float] | None:
    if not (ends := [float(end) for each in ranges for end in each]):
        return None
    low, high = min(ends), max(ends)
    return [low, high if high > low else low + 1]


def _scale(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    return np.nan_to_num((values - np.float64(low)) / ((high - low) / 255)).round().clip(0, 255).astype(np.uint8)


def _scale_bands(bands: Iterable[NDArray[Any]], ranges: Iterable[Sequence[float]]) -> NDArray[np.uint8]:
    return np.stack([_scale(band, *ends) for band, ends in zip(bands, ranges, strict=False)], 2)


def _as_raster(image: Image.Image | Raster) -> Raster:
    if isinstance(image, Raster):
        return image
    if not image.mode.startswith(("I", "F")) and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image))
    if (low_bytes := getattr(image, "low_bytes", None)) is not None:
        values = values.astype(np.uint16) << 8 | np.asarray(low_bytes)
    return Raster(values, values.shape[2] - 1 if image.mode.endswith("A") else None)


def _deep_values(image: Image.Image) -> NDArray[Any]:
    return _as_raster(image).values[..., :3] if hasattr(image, "low_bytes") else np.asarray(image)
