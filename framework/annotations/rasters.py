"""Reads the images that Pillow cannot hold or would misread: TIFFs with any number of bands, and NumPy's arrays."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

NPY_SIGNATURE = b"\x93NUMPY"
TIFF_SIGNATURES = (b"II", b"MM")

# The values of TIFF's tags.
_GDAL_NODATA = 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_GREY = (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
_INTERLEAVED = 1
_ALPHA = (1, 2)  # as extra samples. Any other one is a band
_LERC = 34887
_PILLOWS_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946)  # none, LZW, JPEG, Deflate and PackBits

# tifffile complains of the no-data value that GDAL gives floats by default. That tag is parsed here.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


@dataclass(frozen=True)
class Raster:
    """An image as (H, W, C) `values` of any numeric type, which `numpy.asarray` gives too.

    Attributes:
        alpha: the channel that the file tags as transparency, if any.
        no_data: the value that stands for a missing one, if any. NaN always does.
    """

    values: NDArray[Any]
    alpha: int | None = None
    no_data: float | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.values.astype(dtype or self.values.dtype, copy=bool(copy))

    def band(self, channel: int) -> NDArray[np.float64]:
        """Returns one channel as (H, W), with NaN where it has no data."""
        stored = self.values[..., channel]
        values = stored.astype(np.float64)
        if self.no_data is not None and channel != self.alpha:
            # The tag is text, which need not have all the digits of a float.
            is_float = stored.dtype.kind == "f"
            values[np.isclose(values, self.no_data, rtol=1e-6 if is_float else 0, atol=0)] = np.nan
        return values


@dataclass(frozen=True)
class RasterFile:
    """The header of an open file. `decode` returns its (H, W, C) values, and `channels` includes the `alpha`."""

    format: str
    height: int
    width: int
    channels: int
    dtype: np.dtype[Any]
    decode: Callable[[], NDArray[Any]]
    alpha: int | None = None
    no_data: float | None = None

    @property
    def bands(self) -> int:
        """The number of channels that are not alpha, or 0 for a grey or an 8-bit colour image, which Pillow holds."""
        count = self.channels - (self.alpha is not None)
        is_ordinary = count in (1, 3) and self.alpha in (None, count) if self.dtype == np.uint8 else self.channels == 1
        return 0 if is_ordinary else count

    def read(self) -> Image.Image | Raster:
        """Decodes the image: as a Raster if it has `bands`, and otherwise as Pillow's."""
        raster = Raster(self.decode(), self.alpha, self.no_data)
        if self.bands:
            return raster
        if self.dtype != np.uint8 and (self.dtype != np.uint16 or self.no_data is not None):
            return Image.fromarray(raster.band(0).astype(np.float32))
        return Image.fromarray(raster.values[..., 0] if self.channels == 1 else raster.values)


def open_raster(file: BinaryIO) -> RasterFile | None:
    """Returns a file's header, or None if the file is one for Pillow."""
    start = file.read(len(NPY_SIGNATURE))
    file.seek(0)
    if start == NPY_SIGNATURE:
        return _open_npy(file)
    if start.startswith(TIFF_SIGNATURES):
        with suppress(Exception):  # Pillow then reads it, or says what is wrong with it
            return _open_tiff(file)
    return None


def _open_npy(file: BinaryIO) -> RasterFile:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    while len(shape) > 3 and shape[0] == 1:
        shape = shape[1:]
    if dtype.kind not in "buif" or len(shape) not in (2, 3) or not all(shape):
        raise ValueError(f"it holds {dtype} of the shape {shape}, and not numbers as (H, W), (H, W, C) or (C, H, W)")

    def decode() -> NDArray[Any]:
        file.seek(0)
        return _channels_last(np.load(file, allow_pickle=False).reshape(shape), axes)

    axes = _guess_axes(shape)
    return RasterFile("NPY", *_sides_and_channels(shape, axes), dtype, decode)


def _open_tiff(file: BinaryIO) -> RasterFile | None:
    import tifffile

    tiff: Any = tifffile.TiffFile(file, _multifile=False)  # an OME-TIFF may name other files
    first = tiff.series[0]
    page, samples = first.keyframe, first.keyframe.samplesperpixel
    # tifffile stores an array whose axes have no names as pages, even if its bands come last.
    axes = _guess_axes(first.shape) if (first.kind, first.axes) == ("shaped", "QYX") else first.axes
    # Pages that were appended one by one are a series each. Masks and previews have another type or shape.
    stack = [each for each in tiff.series if (each.shape, each.dtype) == (first.shape, first.dtype)]
    height, width, channels = _sides_and_channels(first.shape, axes)
    channels *= len(stack)
    is_document = first.kind in ("generic", "uniform") and page.photometric not in _GREY
    if first.dtype == bool or (channels > samples and is_document):
        return None
    extras = enumerate(page.extrasamples, samples - len(page.extrasamples))
    alpha = next((channel for channel, kind in extras if kind in _ALPHA and channels == samples), None)
    no_data = None
    with suppress(AttributeError, ValueError):
        no_data = float(page.tags.valueof(_GDAL_NODATA).replace(",", "."))

    def decode() -> NDArray[Any]:
        if page.compression == _LERC and tiff.byteorder == ">" and first.dtype.kind == "f":
            raise ValueError("big-endian floats with LERC compression are not supported")  # tifffile misreads GDAL's
        parts = [_channels_last(each.asarray(maxworkers=1), axes) for each in stack]
        return np.concatenate(parts, 2) if len(parts) > 1 else parts[0]

    header = RasterFile("TIFF", height, width, channels, first.dtype, decode, alpha, no_data)
    return None if channels == samples and _suits_pillow(header, page) else header


def _suits_pillow(header: RasterFile, page: Any) -> bool:
    """Tells whether Pillow reads all of a TIFF of one page, and reads it rightly."""
    if page.photometric not in (_BLACK_IS_ZERO, _RGB):  # such as a palette, or CMYK
        return page.photometric != _WHITE_IS_ZERO or header.channels == 1
    colours, is_big_endian = 3 if page.photometric == _RGB else 1, page.parent.byteorder == ">"
    has_only_colours = header.channels - (header.alpha is not None) == colours
    if not has_only_colours or page.compression not in _PILLOWS_COMPRESSIONS:
        return False
    if is_big_endian and page.parent.is_bigtiff:
        return False
    if header.dtype == np.uint8:
        return page.bitspersample == 8 or header.channels == 1
    if header.no_data is not None or page.bitspersample not in (16, 32) or page.planarconfig != _INTERLEAVED:
        return False
    if header.dtype == np.uint16:
        return header.channels == 1 or colours == 3
    return header.channels == 1 and header.dtype in (np.int16, np.int32, np.float32) and not is_big_endian


def _guess_axes(shape: tuple[int, ...]) -> str:
    """Names the axes of an array. Two equal sides are a square's, and otherwise the bands are the shorter end."""
    if len(shape) == 2:
        return "YX"
    first, middle, last = shape
    return "YXC" if first == middle or (middle != last and last <= first) else "CYX"


def _sides_and_channels(shape: tuple[int, ...], axes: str) -> tuple[int, int, int]:
    height, width = shape[axes.index("Y")], shape[axes.index("X")]
    return height, width, math.prod(shape) // (height * width)


def _channels_last(values: NDArray[Any], axes: str) -> NDArray[Any]:
    """Returns (H, W, C). All other axes, such as a microscope's slices and channels, are joined in their order."""
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    return values.reshape(*values.shape[:2], -1)
