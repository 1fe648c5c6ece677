"""Parses an image's labels or objects from a record of a Hugging Face dataset or of WebDataset's JSON."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from framework.annotations.readers.coco.fields import READ_AS_CORNERS, class_name, flag, has_corners, numbers
from framework.annotations.readers.geometry import Shape, rectangle, shape
from framework.annotations.readers.tool_reader import AnnotatedImage

LABEL_KEYS = ("label", "labels", "fine_label", "class", "cls", "category", "tags", "target")
OBJECT_KEYS = ("objects", "annotations")
CATEGORY_KEYS = ("category_name", "categories", "category", "labels", "label", "classes", "class", "category_id")

_BOX_KEYS = ("bbox", "bboxes", "boxes")  # x, y, width and height; but `boxes` are corners, as in torchvision
_DIFFICULT_KEYS = ("difficult", "is_difficult")


def first_key(wanted: Sequence[str], keys: Collection[str]) -> str | None:
    return next((key for key in wanted if key in keys), None)


def has_objects(record: Mapping[str, Any]) -> bool:
    """Returns whether a record lists objects. One box with one label, as in fine-grained datasets, does not count."""
    has_one_label = isinstance(record.get(first_key(LABEL_KEYS, record) or ""), str | int)
    return bool(first_key(OBJECT_KEYS, record) or (first_key(_BOX_KEYS, record) and not has_one_label))


def label_of(record: Mapping[str, Any], names: Mapping[int, str]) -> str | list[str] | None:
    """Returns a class, a list of tags, or None for an image with no label, which Hugging Face marks with -1."""
    value = record.get(first_key(LABEL_KEYS, record) or "")
    if value is None or value == -1:
        return None
    return [_name_of(each, names) for each in value] if isinstance(value, list) else _name_of(value, names)


def with_objects(item: AnnotatedImage, record: Mapping[str, Any], names: Mapping[int, str]) -> AnnotatedImage:
    """Gives `item` a record's objects: a list of records, or a record of lists. Faulty ones raise a ValueError."""
    if not has_objects(record):
        raise ValueError("it has no `objects`")
    objects = record[key] or [] if (key := first_key(OBJECT_KEYS, record)) else record
    if isinstance(objects, Mapping):
        keys = (*_BOX_KEYS, *CATEGORY_KEYS, *_DIFFICULT_KEYS, "segmentation", "iscrowd", "bbox_mode")
        # Beside the lists, a record may have one mode for all its boxes, or a flag for the whole image.
        shared = {
            key: objects[key] for key in ("bbox_mode", *_DIFFICULT_KEYS) if isinstance(objects.get(key), int | str)
        }
        given = {key: objects[key] for key in keys if objects.get(key) and key not in shared}
        columns = msgspec.convert(given, dict[str, list[Any]])
        if len(set(map(len, columns.values()))) > 1:
            raise ValueError(f"it has {', and '.join(f'{len(each)} of `{key}`' for key, each in columns.items())}")
        objects = [shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for each in msgspec.convert(objects, list[dict[str, Any]]):
        item.shapes.append(found := _parse_object(each, names))
        if found.difficult:
            item.rereadings.append("objects are marked `difficult`, and are ignored in scoring")
        if has_corners(each):
            item.rereadings.append(READ_AS_CORNERS)
    return item


def _parse_object(record: dict[str, Any], names: Mapping[int, str]) -> Shape:
    key = first_key(_BOX_KEYS, record) or "bbox"
    try:
        x, y, third, fourth = numbers(record.get(key), key, 4)
        is_crowd = flag(record.get("iscrowd"), "iscrowd")
        is_difficult = flag(record.get(first_key(_DIFFICULT_KEYS, record) or ""), "difficult")
        are_corners = has_corners(record) or key == "boxes"
    except ValueError as error:
        raise ValueError(f"an object {error}") from None
    corners = (x, y, third, fourth) if are_corners else (x, y, x + third, y + fourth)
    label = record.get(first_key(CATEGORY_KEYS, record) or "")
    name = None if label is None else _name_of(label, names)
    found = shape(name, rectangle(*corners), crowd=is_crowd, difficult=is_difficult, corners=corners)
    polygons = record.get("segmentation")
    if not (isinstance(polygons, list) and polygons and all(polygons)):
        return found
    flat = msgspec.convert(polygons if isinstance(polygons[0], list) else [polygons], list[list[float]])
    return replace(found, parts=[list(zip(part[::2], part[1::2], strict=True)) for part in flat], is_outline=True)


def _name_of(value: Any, names: Mapping[int, str]) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if not isinstance(value, str | int) or not class_name(value):
        raise ValueError(f"the label {value!r:.40} is neither a name nor a whole number")
    if isinstance(value, int) and names and value not in names:
        raise ValueError(f"the label {value} has no name among the {len(names)}")
    return class_name(names[value] if isinstance(value, int) and names else value)
