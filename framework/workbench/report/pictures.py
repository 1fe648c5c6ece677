"""Blends masks into the worst images. The page itself draws boxes and names over them, so that names stay text."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from framework import rle
from framework.evaluation.worst_file import Item, WorstImage

# Blue and orange-red, which the colour-blind can tell apart.
VERDICT_COLOURS = {"right": "#22b8f0", "wrong": "#ff4d2e", "ignored": "#c9ced6"}

_MASK_OPACITY = 110  # of 255


def picture_url(image: WorstImage, items: Sequence[Item]) -> str | None:
    """Returns a data URL, or None if the picture is missing or damaged."""
    try:
        with Image.open(io.BytesIO(image.picture), formats=("JPEG", "PNG")) as stored:
            kind, content, pixels = str(stored.format).lower(), image.picture, stored.convert("RGB")
        if masks := [(item.mask, item.verdict) for item in reversed(items) if item.mask]:
            for mask, verdict in masks:
                cover = Image.fromarray(np.ascontiguousarray(rle.decode(mask)) * np.uint8(_MASK_OPACITY))
                pixels.paste(VERDICT_COLOURS[verdict], mask=cover.resize(pixels.size, Image.Resampling.BOX))
            pixels.save(blended := io.BytesIO(), kind, quality=85)
            content = blended.getvalue()
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
