"""The fields of COCO's annotation and results files, as tools write them.

A faulty one raises a ValueError that reads on from the record's name: `annotations[3] has no ...`.
"""

import json
import math
import reprlib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from framework.annotations.index import ImageId
from framework.errors import UserError

Record = dict[str, Any]

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "none": False, "": False}


def read_json(file: Path, on_record: Callable[[Record], Any] | None = None) -> Any:
    try:
        return json.loads(file.read_bytes(), object_hook=on_record)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text at byte {error.start}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def field(record: Record, name: str) -> Any:
    if record.get(name) is None or isinstance(record[name], list | dict):
        raise ValueError(f"has no `{name}`.")
    return record[name]


def whole(value: Any, name: str, limit: int = 2**53) -> int:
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
    try:
        return numbers([value], name, 1)[0]
    except ValueError:
        raise ValueError(f"has the {name} {reprlib.repr(value)}, which is not a finite number.") from None


def flag(value: Any, name: str) -> bool:
    text = str(value).strip().lower()
    if text not in _FLAGS:
        raise ValueError(f"has {name} {reprlib.repr(value)}, which is neither 0 nor 1.")
    return _FLAGS[text]


def image_id(record: Record, name: str) -> ImageId:
    """Ids are opaque, and matched by their text. A table tool turns 7 into 7.0."""
    value = field(record, name)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else str(value)


def keypoint_list(record: Record, count: int) -> list[float]:
    """x, y and a flag for each of `count` points, which the file may have as one list or as a list a point."""
    values = record["keypoints"]
    if isinstance(values, list) and all(isinstance(point, list) and len(point) == 3 for point in values):
        values = [value for point in values for value in point]
    return numbers(values, "keypoints", 3 * count)


def class_name(value: Any) -> str:
    """Sets are joined by name, so names that look the same have to be the same."""
    return unicodedata.normalize("NFC", str(value).strip())
