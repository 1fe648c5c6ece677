"""COCO's run-length encoding (RLE) of a mask: `{"size": [height, width], "counts": text}`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]

__all__ = ["Rle", "area", "corners", "decode", "encode", "from_box", "from_polygons", "unite"]


def codec() -> Any:
    """Returns hotcoco's functions for masks. They are imported here, since a run with no masks needs none."""
    from hotcoco import mask

    return mask


def encode(bitmap: NDArray[np.uint8]) -> Rle:
    """Encodes an (H, W) array of zeros and ones. Fortran order is fastest."""
    return _as_text(codec().encode(bitmap))


def decode(rle: Rle) -> NDArray[np.uint8]:
    """Returns the mask as an (H, W) array of zeros and ones."""
    return codec().decode(rle)


def from_polygons(polygons: list[list[float]], size: tuple[int, int]) -> Rle:
    """Rasterises the union of any number of polygons, each given as x, y, x, y and so on."""
    nothing = {"size": list(size), "counts": [size[0] * size[1]]}
    return unite([codec().fr_poly(polygon, *size) for polygon in polygons] or [nothing])


def from_box(box: list[float], size: tuple[int, int]) -> Rle:
    """Rasterises a box that is given as x, y, width and height."""
    return _as_text(codec().fr_bbox(box, *size))


def unite(rles: list[Rle]) -> Rle:
    """Returns the union of masks of one size. Their `counts` may also be lists of run lengths."""
    return _as_text(codec().merge(rles))


def corners(rle: Rle) -> tuple[int, int, int, int]:
    """Returns x1, y1, x2, y2 around a mask's pixels, or zeros if it has none."""
    x, y, width, height = map(int, codec().to_bbox(rle))
    return x, y, x + width, y + height


def area(rle: Rle) -> int:
    """Returns the number of a mask's pixels."""
    return codec().area(rle)


def _as_text(rle: Rle) -> Rle:
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}
