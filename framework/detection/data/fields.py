"""The further fields of a detector's objects: their names, their values in a mirror, and their place in a record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framework import ObjectField, UserError, logger

from .keypoints import flip_pairs
from .targets import CHECKED_LABELS, FIELD_NAMES, PER_OBJECT

_KINDS = ("flag", "number", "text")
_OF_DETECTIONS = ("boxes", "labels", "scores", "masks", "keypoints")
# What targets, evaluators' ground truth, detections and their records have already. `difficult` is the same flag.
_TAKEN = {*PER_OBJECT, *CHECKED_LABELS, *_OF_DETECTIONS, FIELD_NAMES} - {"difficult"} | {
    *("handedness", "is_padding", "unpadded_size", "packed_masks", "has_mask", "segmentations", "bbox", "image_id"),
    *("size", "images", "box_masks", "count", "label", "score", "box", "mask", "corners"),
}


def parse_field_names(entries: Sequence[str]) -> dict[str, str]:
    """Returns each name in DATASETS.OBJECT_FIELDS, with the kind that follows its colon, or ""."""
    fields = {}
    for entry in entries:
        name, _, kind = entry.rpartition(":")
        name, kind = (name, kind) if kind in _KINDS else (entry, "")
        if name in _TAKEN:
            raise UserError(
                f"DATASETS.OBJECT_FIELDS: a target or a detection has its own `{name}`. To read the data's, write "
                f"`attributes.{name}`."
            )
        if not name or name in fields:
            raise UserError(f"DATASETS.OBJECT_FIELDS has an empty name, or one name twice: {list(entries)}.")
        fields[name] = kind
    return fields


def mirrored_codes(fields: Mapping[str, ObjectField], given: Sequence[Sequence[str]] | None) -> dict[str, Tensor]:
    """Returns, for each field whose values change in a mirror, the new code at the index of each old one, and of -1.

    `given` lists pairs of values. Without it, values that differ only in left and right are paired.
    """
    for pair in given or ():
        if len(set(pair)) != 2 or not any(set(pair) <= set(field.values) for field in fields.values()):
            raise UserError(f"INPUT.FIELD_FLIP_PAIRS: {list(pair)} are not two values of one of the text fields.")
    tables = {}
    for name, field in fields.items():
        values = field.values if field.kind == "text" else ()
        own = [[values.index(value) for value in pair] for pair in given or () if set(pair) <= set(values)]
        if pairs := flip_pairs(values) if given is None else own:
            tables[name] = torch.tensor([*range(len(values)), -1])
            for first, second in pairs:
                tables[name][first], tables[name][second] = second, first
            shown = ", ".join(f"{values[first]} and {values[second]}" for first, second in pairs)
            logger.info(
                f"These values of `{name}` change places in a flip, as INPUT.FIELD_FLIP_PAIRS can set: {shown}."
            )
    return tables


def mirror_fields(found: dict[str, Any], tables: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns detections with the codes that the model has predicted changed by the `tables` of `mirrored_codes`."""
    names = [name for name in tables if isinstance(found.get(name), Tensor) and not found[name].is_floating_point()]
    return found | {name: tables[name].to(found[name].device)[found[name].long()] for name in names}


def further_columns(found: Mapping[str, Any], fields: Mapping[str, ObjectField]) -> dict[str, list[Any]]:
    """Returns what a model has added to each of an image's detections, as values that JSON can hold.

    Whole numbers under the name of one of `fields` become the flags or the text that they stand for.
    """
    columns = {}
    for name, values in found.items():
        is_tensor = isinstance(values, Tensor) and values.ndim > 0
        is_plain = isinstance(values, list | tuple) and all(
            isinstance(each, str | int | float | None) for each in values
        )
        if name not in _OF_DETECTIONS and (is_tensor or is_plain) and len(values) == len(found["boxes"]):
            rows = values.tolist() if is_tensor else values
            columns[str(name)] = [_plain(row, fields[name].values if name in fields else ()) for row in rows]
    return columns


def _plain(row: Any, values: Sequence[Any]) -> Any:
    if isinstance(row, list):
        return [_plain(each, values) for each in row]
    if values and isinstance(row, int):
        return values[row] if 0 <= row < len(values) else None
    return None if isinstance(row, float) and not math.isfinite(row) else row
