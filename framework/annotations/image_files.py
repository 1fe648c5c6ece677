"""Opens and decodes image files, and decides when EXIF rotation applies."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from framework.annotations import limits
from framework.annotations.packs import Member
from framework.annotations.rasters import Raster, RasterFile, open_raster
from framework.errors import UserError

Size = tuple[int, int]  # height and width
Header = Image.Image | RasterFile

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)[BLN]")  # 16-bit colour, of which Pillow keeps only the high bytes

# Pillow's default limit is too low for aerial images. It warns above this value, and refuses above twice this value.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.PIXELS)


class DamagedImage(UserError):
    """Raised for a file that exists but cannot be decoded."""


@contextmanager
def opened(path: Path | str | Member, reads_bands: bool = True) -> Iterator[Header]:
    """Opens an image without decoding it. Any failure, inside the block too, becomes a UserError.

    Without `reads_bands`, Pillow opens every file. It leaves out further pages, and bands that are not colours.
    """
    if not isinstance(path, Member) and os.path.exists(path) and not os.path.isfile(path):  # a FIFO would wait for ever
        raise UserError(f"{path} is not a file.")
    try:
        with io.BytesIO(path.read_bytes()) if isinstance(path, Member) else open(path, "rb") as file:
            raster = open_raster(file) if reads_bands else None
            with nullcontext(raster) if raster else Image.open(file if isinstance(path, Member) else path) as image:
                if image.width * image.height > limits.PIXELS:
                    raise Image.DecompressionBombError
                if raster and raster.channels > (
                    most := min(limits.BANDS, limits.VALUES // (raster.width * raster.height))
                ):
                    raise UserError(
                        f"{path} has {raster.channels:,} bands or pages, and the limit at its size is {most:,}. "
                        "Save fewer in a file."
                    )
                yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than {limits.PIXELS:,} pixels, the limit. Cut it into tiles.") from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make Pillow raise almost anything
        kind = UserError if getattr(error, "errno", None) else DamagedImage
        raise kind(f"{path} cannot be read as an image: {error}. Replace it, or remove its record.") from None


def _is_rotated(image: Header) -> bool:
    """Returns whether EXIF rotation swaps the image's sides. TIFFs are excluded: Pillow rotates them itself.

    It reads only the header, and Pillow caches that EXIF data on the image.
    """
    if isinstance(image, RasterFile):
        return False
    return image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def shown_size(image: Header, recorded: Size | None, path: object) -> Size:
    """Returns the (height, width) that `read_image` will give, and checks it against the `recorded` size.

    EXIF rotation applies, unless only the unrotated image has the recorded size.
    """
    stored = (image.height, image.width)
    shown = (image.width, image.height) if _is_rotated(image) else stored
    if recorded not in (None, stored, shown):
        raise UserError(
            f"{path} is {shown[1]}x{shown[0]} pixels, but its record says {recorded and recorded[1]}x"
            f"{recorded and recorded[0]}. Use the image that was annotated, or correct the record."
        )
    return recorded or shown


def is_deep(image: Header) -> bool:
    """Returns whether a grey or colour image has more than 8 bits a channel, from its header."""
    if isinstance(image, RasterFile):
        return not image.bands and image.dtype != "uint8"
    return image.mode.startswith(("I", "F")) or _has_deep_colour(image)


def read_image(
    path: Path | Member,
    size: Size | None = None,
    reduction: Callable[[Size], int] = lambda size: 1,
    reads_bands: bool = True,
) -> Image.Image | Raster:
    """Decodes an image, and applies its EXIF rotation unless only the unrotated image has `size`.

    A 16-bit colour image comes back as its high bytes, with the low bytes as a second image in `low_bytes`. An image
    with bands comes back as a Raster.

    Args:
        size: the (height, width) that the annotations record, if any.
        reduction: given the full size, returns the factor by which a JPEG may shrink in decoding. Sides are rounded up.
        reads_bands: as for `opened`.
    """
    with opened(path, reads_bands) as image:
        shown = shown_size(image, size, path)
        if isinstance(image, RasterFile):
            return image.read()
        has_deep_colour = _has_deep_colour(image)
        skips_rotation = shown != (image.width, image.height) and _is_rotated(image)
        if (divisor := reduction(shown)) > 1:
            image.draft(None, (image.width // divisor, image.height // divisor))
        _load(image, skips_rotation)
    if has_deep_colour:
        with opened(path, reads_bands=False) as again:
            _swap_bytes(again)
            _load(again, skips_rotation)
        image.low_bytes = again  # type: ignore[attr-defined]
    return image


def _load(image: Any, skips_rotation: bool) -> None:
    image.load()
    if not skips_rotation:
        ImageOps.exif_transpose(image, in_place=True)


def _has_deep_colour(image: Any) -> bool:
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    layout = image.tile[0].args
    return bool(_DEEP_COLOUR.fullmatch(layout if isinstance(layout, str) else layout[0]))


def _swap_bytes(image: Any) -> None:
    """Makes Pillow decode the image in the opposite byte order, so that it keeps the low bytes."""

    def swapped(layout: Any) -> Any:
        if not isinstance(layout, str):
            return swapped(layout[0]), *layout[1:]
        return layout[:-1] + ("L" if layout.endswith("B") else "B")

    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
