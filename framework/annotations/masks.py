"""Converts instance masks between COCO's forms and the index's packed bytes."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.annotations.index import PackedBytes
from framework.rle import Rle, codec, decode, from_polygons

_POLYGONS, _RLE = b"P", b"R"
_SIZE = struct.Struct("<II")
_encode = msgspec.msgpack.Encoder().encode
_decode_polygons = msgspec.json.Decoder(list[Annotated[list[float], msgspec.Meta(min_length=6)]]).decode


def pack_mask(segmentation: Any) -> tuple[bytes, int]:
    """Packs a COCO `segmentation` into bytes, which are empty if there is no mask.

    Also returns the number of polygons that were dropped for having fewer than 3 points.
    """
    if type(segmentation) is msgspec.Raw:
        return _pack_json(segmentation)
    if not segmentation:
        return b"", 0
    try:
        if isinstance(segmentation, dict):
            return _pack_rle(segmentation), 0
        if isinstance(segmentation, list):
            return _pack_polygons(segmentation)
    except (KeyError, TypeError, ValueError, OverflowError, struct.error) as error:
        raise ValueError(f"has a `segmentation` that is neither polygons nor a whole RLE: {error}.") from None
    raise ValueError("has a `segmentation` that is neither a list of polygons nor an RLE.")


def _pack_json(text: msgspec.Raw) -> tuple[bytes, int]:
    """Packs a `segmentation` that is still JSON. Well-formed polygons skip NumPy, whose calls are slow."""
    try:
        parts = _decode_polygons(text)
        if len(parts[0]) % 2 == 0 if len(parts) == 1 else parts and not any(len(part) % 2 for part in parts):
            return _POLYGONS + _encode(parts), 0
    except (msgspec.MsgspecError, RecursionError):
        pass
    try:
        return pack_mask(msgspec.json.decode(text))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"has a `segmentation` that cannot be read: {error}.") from None


def _pack_rle(rle: Rle) -> bytes:
    height, width = (int(side) for side in rle["size"])
    counts = rle["counts"]
    if not counts:
        return b""
    if isinstance(counts, list):
        counts = list(map(int, counts))
    total = sum(counts) if isinstance(counts, list) else _count_pixels(counts)
    if total != height * width:
        raise ValueError(f"its runs add up to {total}, not to {height} × {width}")
    compressed = codec().merge([{"size": [height, width], "counts": counts}])
    return _RLE + _SIZE.pack(height, width) + compressed["counts"]


def _count_pixels(counts: str) -> int:
    """Returns the sum of the run lengths in a compressed RLE string.

    Each run is a group of characters of five bits each, lowest first. From the fourth run on, the stored value is the
    difference from two runs before.
    """
    codes = np.frombuffer(str.encode(counts), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 0x20 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("its text is cut short")
    starts = np.concatenate([[0], ends[:-1] + 1])
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends - starts + 1))
    runs = np.add.reduceat((codes & 0x1F) << shifts, starts) - ((codes[ends] & 0x10) << (shifts[ends] + 1))
    return int(runs[0] + runs[1::2].cumsum().sum() + runs[2::2].cumsum().sum())


def _pack_polygons(parts: list[Any]) -> tuple[bytes, int]:
    is_one = not isinstance(parts[0], list) or (len(parts) > 2 and all(len(part) == 2 for part in parts))
    polygons = [np.array(part, dtype=np.float64).ravel() for part in ([parts] if is_one else parts)]
    kept = [polygon for polygon in polygons if len(polygon) >= 6]
    if any(len(polygon) % 2 or not np.isfinite(polygon).all() for polygon in kept):
        raise ValueError("a polygon is pairs of numbers")
    short = sum(0 < len(polygon) < 6 for polygon in polygons)
    return _POLYGONS + _encode([polygon.tolist() for polygon in kept]) if kept else b"", short


def polygons_of(packed: bytes) -> list[list[float]]:
    """Returns a mask's polygons, each as x, y, x, y, ... An RLE or an empty mask has none."""
    return msgspec.msgpack.decode(packed[1:]) if packed.startswith(_POLYGONS) else []


def scaled_polygon(packed: bytes, scale: NDArray[np.float64]) -> bytes:
    """Multiplies a mask of one polygon by `scale`, a factor for x and one for y. An empty mask stays empty."""
    return packed and _POLYGONS + _encode([(np.reshape(polygons_of(packed), (-1, 2)) * scale).ravel().tolist()])


def rle_rows(masks: PackedBytes) -> list[int]:
    """Returns the indices of the masks that are stored as RLE."""
    rows = np.flatnonzero(np.diff(masks.starts))
    return rows[np.frombuffer(masks.buffer, np.uint8)[masks.starts[rows]] == _RLE[0]].tolist()


def rle_size(packed: bytes) -> tuple[int, int] | None:
    """Returns the (height, width) of a packed RLE, or None for polygons."""
    return _SIZE.unpack_from(packed, 1) if packed.startswith(_RLE) else None


def as_rle(packed: bytes, size: tuple[int, int]) -> Rle:
    """Converts a packed, non-empty mask to an RLE for an image of `size`, a (height, width)."""
    if packed.startswith(_RLE):
        return {"size": list(size), "counts": packed[1 + _SIZE.size :].decode()}
    return from_polygons(polygons_of(packed), size)


def unpack_mask(packed: bytes) -> list[list[float]] | Rle:
    """Returns a packed mask as COCO's `segmentation`: an RLE, or its polygons, of which an empty mask has none."""
    return as_rle(packed, size) if (size := rle_size(packed)) else polygons_of(packed)


def contours_of(masks: Sequence[bytes]) -> NDArray[np.float32]:
    """Returns (N, P, 2): points whose convex hull is that of each packed mask. The last one repeats as padding."""
    contours = list(map(_contour, masks))
    longest = max(map(len, contours), default=4)
    padded = [points[np.minimum(np.arange(longest), len(points) - 1)] for points in contours]
    return np.array(padded, dtype=np.float32).reshape(len(masks), longest, 2)


def _contour(packed: bytes) -> NDArray[Any]:
    """Returns the points of a mask's polygons or, for an RLE, the corners of each row's outermost pixels."""
    if not (size := rle_size(packed)):
        return np.concatenate(polygons_of(packed)).reshape(-1, 2)
    pixels = decode(as_rle(packed, size))
    rows = np.flatnonzero(pixels.any(1))
    ends = pixels[rows].argmax(1), size[1] - pixels[rows, ::-1].argmax(1)
    return np.concatenate([np.column_stack([x, y]) for x in ends for y in (rows, rows + 1)])


def extent(packed: bytes) -> tuple[list[float], float]:
    """Returns the bounding box (x, y, width, height) and the area of a packed, non-empty mask."""
    if size := rle_size(packed):
        rle = as_rle(packed, size)
        return codec().to_bbox(rle).tolist(), float(codec().area(rle))
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in polygons_of(packed)]
    points = np.concatenate(polygons)
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in (polygon.T for polygon in polygons))
    return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()], float(area)
