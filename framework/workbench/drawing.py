"""Images with their objects drawn on them, and sheets of those."""

import colorsys
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_CELL, _CAPTION, _GAP, _COLUMNS = (400, 320), 24, 8, 4
_MOST_LABELS = 25  # more would hide the image
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Mark:
    """One object, in the image's pixels. `mask` is (H, W), and `keypoints` (K, 3)."""

    label: int
    text: str
    box: Sequence[float]
    mask: Any = None
    keypoints: Any = None


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    caption: str
    marks: Sequence[Mark] = field(default_factory=list)


def colour(label: int) -> tuple[int, int, int]:
    """Neighbouring labels get hues that are far apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.12 + label * _GOLDEN) % 1, 0.7, 1))
    return red, green, blue


def drawn(picture: Picture, scale: float = 1.0) -> Image.Image:
    """The marks are drawn after the scaling, so that their lines and letters stay sharp."""
    size = (max(1, round(picture.image.width * scale)), max(1, round(picture.image.height * scale)))
    image = picture.image.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    for mark in picture.marks:
        if mark.mask is not None:
            cover = Image.fromarray(np.where(np.asarray(mark.mask), 100, 0).astype(np.uint8)).resize(
                size, Image.Resampling.BILINEAR
            )
            image.paste(colour(mark.label), mask=cover)
    pen, font = ImageDraw.Draw(image), _font(max(11, max(size) // 60))
    for mark in picture.marks:
        pen.rectangle([value * scale for value in mark.box], outline=colour(mark.label), width=max(2, max(size) // 400))
        for x, y, is_shown in () if mark.keypoints is None else mark.keypoints.tolist():
            if is_shown:
                pen.ellipse([x * scale - 2.5, y * scale - 2.5, x * scale + 2.5, y * scale + 2.5], "white", "black")
    one_of_each = {mark.label: mark for mark in picture.marks}.values()
    for mark in picture.marks if len(picture.marks) <= _MOST_LABELS else one_of_each:
        text = _fitted(mark.text, font, size[0] - 4)
        width, height = font.getlength(text) + 4, font.size + 3
        left, top = max(0, min(mark.box[0] * scale, size[0] - width)), max(0, mark.box[1] * scale - height)
        pen.rectangle([left, top, left + width, top + height], fill=colour(mark.label))
        pen.text((left + 2, top), text, fill="black", font=font)
    return image


def captioned(image: Image.Image, scores: Sequence[tuple[str, float]]) -> Image.Image:
    """With a line under it for each class, over a bar as long as its score."""
    font = _font(max(14, image.width // 40))
    width, line = max(image.width, _CELL[0]), round(font.size * 1.6)
    page = Image.new("RGB", (width, image.height + line * len(scores)), "white")
    page.paste(image, ((width - image.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for number, (name, score) in enumerate(scores):
        top, share = image.height + number * line, f"{score:.1%}"
        pen.rectangle([0, top + 1, score * width, top + line - 2], fill=(174, 209, 245))
        pen.text((6, top + line / 2), _fitted(name, font, width - 24 - font.getlength(share)), "black", font, "lm")
        pen.text((width - 6, top + line / 2), share, "black", font, "rm")
    return page


def fitted_to_sheet(picture: Picture) -> Picture:
    """Small, with its marks drawn in, so that a sheet's images need not all be in memory at full size."""
    scale = min(side / own for side, own in zip(_CELL, picture.image.size, strict=True))
    return Picture(drawn(picture, scale), picture.caption)


def sheet(pictures: Sequence[Picture]) -> Image.Image:
    columns, (width, height) = min(_COLUMNS, len(pictures)), (_CELL[0] + _GAP, _CELL[1] + _CAPTION + _GAP)
    page = Image.new("RGB", (columns * width + _GAP, -(-len(pictures) // columns) * height + _GAP), "white")
    pen, font = ImageDraw.Draw(page), _font(14)
    for number, picture in enumerate(pictures):
        left, top, image = _GAP + number % columns * width, _GAP + number // columns * height, picture.image
        page.paste(image, (left + (_CELL[0] - image.width) // 2, top + _CELL[1] - image.height))
        caption = _fitted(picture.caption, font, _CELL[0])
        pen.text((left + _CELL[0] / 2, top + _CELL[1] + 3), caption, fill="black", font=font, anchor="ma")
    return page


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _fitted(text: str, font: ImageFont.FreeTypeFont, width: float) -> str:
    text = shown = printable(text[:200])
    while text and font.getlength(shown) > width:
        text = text[:-1]
        shown = f"{text}…"
    return shown


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has accents, Greek and Cyrillic. Pillow's own has not."""
    return ImageFont.truetype(str(files("matplotlib") / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"), size)
