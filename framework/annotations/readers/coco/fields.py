"""The fields of COCO's annotation and results files, as tools write them.

A faulty one raises a ValueError that reads on from the record's name: `annotations[3] has no ...`.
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

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "none": False, "": False}


def read_json(file: Path, quickly: Callable[[bytes], Any] = json.loads) -> Any:
    """`quickly` may refuse what only Python's own parser takes: a BOM, UTF-16, NaN, another shape."""
    try:
        if file.stat().st_size > limits.JSON_BYTES:
            raise UserError(f"{file} is larger than {limits.JSON_BYTES:,} bytes, the limit for a JSON file.")
        content = file.read_bytes()
        with suppress(msgspec.MsgspecError):
            return quickly(content)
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
    value = record.get(name)
    if value is None or isinstance(value, (list, dict)):
        raise ValueError(f"has no `{name}`.")
    return value


def column(records: list[Record], name: str, kind: Any) -> list[Any]:
    """That field of every record, if all are of that kind as they stand."""
    try:
        return msgspec.convert([record.get(name) for record in records], list[kind])
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def whole(value: Any, name: str, limit: int = 2**53) -> int:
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


def image_id(record: Record, name: str) -> ImageId:
    """Ids are opaque, and matched by their text. A table tool turns 7 into 7.0."""
    if type(value := record.get(name)) is int:
        return value
    value = field(record, name)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value)


def keypoint_list(record: Record, count: int) -> list[float]:
    """x, y and a flag for each of `count` points, which the file may have as one list or as a list a point."""
    values = record["keypoints"]
    if isinstance(values, list) and all(isinstance(point, list) and len(point) == 3 for point in values):
        values = [value for point in values for value in point]
    return numbers(values, "keypoints", 3 * count)


def class_name(value: Any) -> str:
    """Sets are joined by name, so names that look the same have to be the same."""
    return unicodedata.normalize("NFC", str(value).strip())
