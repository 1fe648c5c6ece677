"""Lays captioned pictures out on one sheet."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from framework.tasks.fonts import text_mask

_CELL, _CAPTION, _GAP, _COLUMNS = (400, 320), 24, 8, 4


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    caption: str


def scale_to_cell(image: Image.Image) -> float:
    """Returns the factor at which an image just fits its place on the sheet."""
    return min(side / own for side, own in zip(_CELL, image.size, strict=True))


def make_sheet(pictures: Sequence[Picture]) -> Image.Image:
    columns, (width, height) = min(_COLUMNS, len(pictures)), (_CELL[0] + _GAP, _CELL[1] + _CAPTION + _GAP)
    page = Image.new("RGB", (columns * width + _GAP, -(-len(pictures) // columns) * height + _GAP), "white")
    for number, picture in enumerate(pictures):
        left, top, image = _GAP + number % columns * width, _GAP + number // columns * height, picture.image
        page.paste(image, (left + (_CELL[0] - image.width) // 2, top + _CELL[1] - image.height))
        caption = text_mask(picture.caption, 14, _CELL[0])
        page.paste("black", (left + (_CELL[0] - caption.width) // 2, top + _CELL[1] + 3), caption)
    return page
