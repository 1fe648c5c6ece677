"""Parses the fields of annotation and results files, accepting the variations that tools write.

A faulty field raises a ValueError whose text is written to follow the record's name: `annotations[3] has no ...`.
"""

import json
import math
import reprlib
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations import limits
from framework.annotations.index import ImageId
from framework.errors import UserError

Record = dict[str, Any]

READ_AS_CORNERS = "boxes are read as two corners, as their `bbox_mode` says"

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "none": False, "": False}
# Detectron2's `BoxMode`, by number and by name: whether a box is two corners.
_BOX_MODES = {"0": True, "0.0": True, "xyxy_abs": True, "1": False, "1.0": False, "xywh_abs": False}


def read_json(file: Path, fast_parser: Callable[[bytes], Any] = json.loads) -> Any:
    """Parses a JSON file with `fast_parser`, or with `json` if that refuses it: a BOM, UTF-16, NaN, another schema."""
    try:
        if file.stat().st_size > limits.JSON_BYTES:
            raise UserError(f"{file} is larger than {limits.JSON_BYTES:,} bytes, the limit for a JSON file.")
        content = file.read_bytes()
        with suppress(msgspec.MsgspecError):
            return fast_parser(content)
        return json.loads(content)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text at byte {error.start}. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{file} is nested more than {limits.JSON_DEPTH} deep, the limit for a JSON file.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def field(record: Record, name: str) -> Any:
    """Returns a required scalar field."""
    value = record.get(name)
    if value is None or isinstance(value, (list, dict)):
        raise ValueError(f"has no `{name}`.")
    return value


def column(records: list[Record], name: str, kind: Any) -> list[Any]:
    """Returns one field of every record. Raises ValueError unless all values already have the type `kind`."""
    try:
        return msgspec.convert([record.get(name) for record in records], list[kind])
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def whole(value: Any, name: str, limit: int = 2**53) -> int:
    """Converts a value to an integer from 0 to `limit` - 1."""
    if type(value) is int and 0 <= value < limit:
        return value
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1.0
    if not (number.is_integer() and 0 <= number < limit):
        raise ValueError(f"has {name} {reprlib.repr(value)}, which is not a whole number from 0 to {limit - 1:,}.")
    return int(number)


def numbers(values: Any, name: str, count: int) -> list[float]:
    """Converts a list to exactly `count` finite floats."""
    try:
        converted = list(map(float, values)) if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        converted = []
    if len(converted) != count or not math.isfinite(sum(converted)):
        raise ValueError(f"has the {name} {reprlib.repr(values)}, which is not {count} finite numbers.")
    return converted


def number(value: Any, name: str) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    try:
        return numbers([value], name, 1)[0]
    except ValueError:
        raise ValueError(f"has the {name} {reprlib.repr(value)}, which is not a finite number.") from None


def flag(value: Any, name: str) -> bool:
    if not value and value in (0, None):
        return False
    text = str(value).strip().lower()
    if text not in _FLAGS:
        raise ValueError(f"has {name} {reprlib.repr(value)}, which is neither 0 nor 1.")
    return _FLAGS[text]


def has_corners(record: Record) -> bool:
    """Returns whether an object's `bbox_mode`, which Detectron2's records have, says that its box is two corners."""
    if (mode := record.get("bbox_mode")) in (None, ""):
        return False
    if (text := str(mode).strip().lower().removeprefix("boxmode.")) not in _BOX_MODES:
        raise ValueError(
            f"has bbox_mode {reprlib.repr(mode)}. Convert its box to pixels, as two corners (0) or as x, y, width and "
            "height (1)."
        )
    return _BOX_MODES[text]


def image_id(record: Record, name: str) -> ImageId:
    """Returns an image id as an int or a string. 7.0 becomes 7, since spreadsheet tools write ids as floats."""
    if type(value := record.get(name)) is int:
        return value
    value = field(record, name)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value)


def keypoint_list(record: Record, count: int) -> list[float]:
    """Returns x, y and a flag for each of `count` keypoints, flat. The file may have them flat or nested."""
    values = record["keypoints"]
    if isinstance(values, list) and all(isinstance(point, list) and len(point) == 3 for point in values):
        values = [value for point in values for value in point]
    return numbers(values, "keypoints", 3 * count)


def class_name(value: Any) -> str:
    """Strips and Unicode-normalises a class name. Datasets are joined by name, so lookalikes must be equal."""
    return unicodedata.normalize("NFC", str(value).strip())
