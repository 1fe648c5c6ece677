"""Parses an image's labels or objects from a record of a Hugging Face dataset or of WebDataset's JSON."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from framework.annotations.readers.coco.fields import class_name, flag, numbers
from framework.annotations.readers.geometry import Shape, rectangle, shape

LABEL_KEYS = ("label", "labels", "fine_label", "class", "cls", "category", "tags", "target")
OBJECT_KEYS = ("objects", "annotations")
CATEGORY_KEYS = ("category_name", "categories", "category", "labels", "label", "classes", "class", "category_id")

_BOX_KEYS = ("bbox", "bboxes", "boxes")  # x, y, width and height; but `boxes` are corners, as in torchvision


def first_key(wanted: Sequence[str], keys: Collection[str]) -> str | None:
    return next((key for key in wanted if key in keys), None)


def has_objects(record: Mapping[str, Any]) -> bool:
    """Returns whether a record lists objects. One box with one label, as in fine-grained datasets, does not count."""
    has_one_label = isinstance(record.get(first_key(LABEL_KEYS, record) or ""), str | int)
    return bool(first_key(OBJECT_KEYS, record) or (first_key(_BOX_KEYS, record) and not has_one_label))


def label_of(record: Mapping[str, Any], names: Sequence[str]) -> str | list[str] | None:
    """Returns a class, a list of tags, or None for an image with no label, which Hugging Face marks with -1."""
    value = record.get(first_key(LABEL_KEYS, record) or "")
    if value is None or value == -1:
        return None
    return [_name_of(each, names) for each in value] if isinstance(value, list) else _name_of(value, names)


def shapes_of(record: Mapping[str, Any], names: Sequence[str]) -> list[Shape]:
    """Returns a record's objects, stored as a list of records or a record of lists. Raises ValueError if faulty."""
    if not has_objects(record):
        raise ValueError("it has no `objects`")
    objects = record[key] or [] if (key := first_key(OBJECT_KEYS, record)) else record
    if isinstance(objects, Mapping):
        keys = (*_BOX_KEYS, *CATEGORY_KEYS, "segmentation", "iscrowd")
        columns = msgspec.convert({key: objects[key] for key in keys if objects.get(key)}, dict[str, list[Any]])
        if len(set(map(len, columns.values()))) > 1:
            raise ValueError(f"it has {', and '.join(f'{len(each)} of `{key}`' for key, each in columns.items())}")
        objects = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [_parse_object(each, names) for each in msgspec.convert(objects, list[dict[str, Any]])]


def _parse_object(record: dict[str, Any], names: Sequence[str]) -> Shape:
    key = first_key(_BOX_KEYS, record) or "bbox"
    try:
        x, y, third, fourth = numbers(record.get(key), key, 4)
        is_crowd = flag(record.get("iscrowd"), "iscrowd")
    except ValueError as error:
        raise ValueError(f"an object {error}") from None
    corners = (x, y, third, fourth) if key == "boxes" else (x, y, x + third, y + fourth)
    label = record.get(first_key(CATEGORY_KEYS, record) or "")
    found = shape(
        None if label is None else _name_of(label, names), rectangle(*corners), crowd=is_crowd, corners=corners
    )
    polygons = record.get("segmentation")
    if not (isinstance(polygons, list) and polygons and all(polygons)):
        return found
    flat = msgspec.convert(polygons if isinstance(polygons[0], list) else [polygons], list[list[float]])
    return replace(found, parts=[list(zip(part[::2], part[1::2], strict=True)) for part in flat], is_outline=True)


def _name_of(value: Any, names: Sequence[str]) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if not isinstance(value, str | int) or not class_name(value):
        raise ValueError(f"the label {value!r:.40} is neither a name nor a whole number")
    if isinstance(value, int) and names and not (0 <= value < len(names) and names[value]):
        raise ValueError(f"the label {value} has no name among the {len(names)}")
    return class_name(names[value] if isinstance(value, int) and names else value)
