"""Draws boxes, masks, keypoints and class scores on images. Nothing here imports torch."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from framework.tasks.fonts import text_mask

_MOST_LABELS = 25  # more would hide the image
_LEAST_BAR_WIDTH = 400
_GOLDEN = (math.sqrt(5) - 1) / 2


def colour(label: int) -> tuple[int, int, int]:
    """Returns a class's colour. Neighbouring labels get hues that are far apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.12 + label * _GOLDEN) % 1, 0.7, 1))
    return red, green, blue


def has_location(record: Mapping[str, Any]) -> bool:
    return any(record.get(key) is not None for key in ("box", "mask", "keypoints"))


def draw_records(
    image: Image.Image, records: Sequence[Mapping[str, Any]], classes: Sequence[str], scale: float
) -> Image.Image:
    """Returns the image, resized by `scale`, with records as `TaskCommands` describes them. The first is on top.

    A record's `text` replaces its label and score. Drawing follows the resizing, so that lines and letters stay sharp.
    """
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image = image.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    _draw_objects(image, [record for record in reversed(records) if has_location(record)], classes, scale)
    scored = [record for record in records if "score" in record and not has_location(record)]
    return _add_score_bars(image, scored) if scored else image


def _draw_objects(
    image: Image.Image, records: Sequence[Mapping[str, Any]], classes: Sequence[str], scale: float
) -> None:
    size = image.size
    colours = [colour(classes.index(each["label"]) if each.get("label") in classes else 0) for each in records]
    for record, fill in zip(records, colours, strict=True):
        if record.get("mask") is not None:
            _tint(image, np.asarray(record["mask"], dtype=bool), fill)
    pen, font_size, line_width = ImageDraw.Draw(image), max(12, max(size) // 60), max(2, max(size) // 400)
    for record, fill in zip(records, colours, strict=True):
        if corners := [(x * scale, y * scale) for x, y in record.get("corners") or ()]:
            pen.line(corners + corners[:2], fill, line_width, "curve")
        elif "box" in record:
            pen.rectangle([value * scale for value in record["box"]], outline=fill, width=line_width)
        for x, y, is_shown in record.get("keypoints", ()):
            if is_shown:
                pen.ellipse([x * scale - 2.5, y * scale - 2.5, x * scale + 2.5, y * scale + 2.5], "white", "black")
    named = [(record, fill) for record, fill in zip(records, colours, strict=True) if "label" in record]
    if len(named) > _MOST_LABELS:
        named = list({record["label"]: (record, fill) for record, fill in named}.values())
    for record, fill in named:
        text = f"{record['label']} {record['score']:.0%}" if "score" in record else record["label"]
        letters = text_mask(record.get("text", text), font_size, size[0] - 4)
        (x, y), width, height = _label_position(record), letters.width + 2, letters.height
        left, top = max(0, min(x * scale, size[0] - width)), max(0, y * scale - height)
        pen.rectangle([left, top, left + width, top + height], fill=fill)
        image.paste("black", (round(left) + 2, round(top)), letters)


def _tint(image: Image.Image, mask: NDArray[np.bool_], fill: tuple[int, int, int]) -> None:
    """Colours the image under a mask of any size. Only the mask's box is resized, as a large image has many."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if len(rows):
        scale = np.tile(np.divide(image.size, mask.shape[::-1]), 2)
        left, top, right, bottom = (scale * [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]).round().astype(int)
        cover = Image.fromarray(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] * np.uint8(100))
        cover = cover.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BILINEAR)
        image.paste(fill, (int(left), int(top)), cover)


def _label_position(record: Mapping[str, Any]) -> Sequence[float]:
    """Returns the (x, y) of a box's top corner, of the mask's pixel nearest to its middle, or of the first keypoint."""
    if record.get("corners"):
        return min(record["corners"], key=lambda corner: corner[1])
    if "box" in record:
        return record["box"][:2]
    if record.get("mask") is None:
        return next(iter(record["keypoints"]), (0, 0))[:2]
    pixels = np.argwhere(np.asarray(record["mask"]))[:, ::-1]
    return pixels[np.abs(pixels - np.median(pixels, 0)).sum(1).argmin()].tolist() if len(pixels) else (0, 0)


def _add_score_bars(image: Image.Image, records: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Returns the image with a line under it for each record, on a bar as long as its score."""
    font_size = max(14, image.width // 40)
    width, line = max(image.width, _LEAST_BAR_WIDTH), round(font_size * 1.6)
    page = Image.new("RGB", (width, image.height + line * len(records)), "white")
    page.paste(image, ((width - image.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for number, record in enumerate(records):
        top, percent = image.height + number * line, text_mask(f"{record['score']:.1%}", font_size, width)
        name = text_mask(record.get("label", ""), font_size, width - 24 - percent.width)
        pen.rectangle([0, top + 1, max(record["score"], 0) * width, top + line - 2], fill=(174, 209, 245))
        for letters, left in ((name, 6), (percent, width - 4 - percent.width)):
            page.paste("black", (left, top + (line - letters.height) // 2), letters)
    return page
