"""Decides what the further fields of objects hold, and gives their values the same numbers in all of a run's data."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.builder import in_natural_order
from framework.annotations.index import FieldTable, Index
from framework.data.datasets.joined import Part
from framework.errors import UserError, some_of, suggest
from framework.runtime.log import logger
from framework.tasks.vocabulary import ObjectField

Fields = dict[str, ObjectField]

_KEY = "DATASETS.OBJECT_FIELDS"
_FLAG_WORDS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}
# Among flags or numbers these stand for no value. Among other text they are categories, as in `damage: none`.
_GAPS = {"n/a", "na", "nan", "inf", "-inf", "none", "null", "unknown", "unspecified", "-", "?"}
_MANY_NUMBERS = 10  # with more than these, a few words are taken for mistakes and not for further categories
_WITH_COMMA = re.compile(r"-?[\d.]+,[\d.,]+")  # a decimal comma, or one between thousands
_LARGEST = float(np.finfo(np.float32).max)


def find_fields(wanted: Mapping[str, str], parts: Sequence[Part], others: Sequence[Part] = ()) -> Fields:
    """Describes each `wanted` field, given as a name and a kind or "", by its values in `parts` and `others`.

    One of `parts` has to have it. A dataset that no reader fills describes its own, in its `object_fields`.
    """
    declared = {name: field for part in parts for name, field in _declared(part).items() if name in wanted}
    rest = {name: kind for name, kind in wanted.items() if name not in declared}
    found = declared | _describe_fields(rest, _indexes(parts), _indexes(others))
    return {name: found[name] for name in wanted}


def _describe_fields(wanted: Mapping[str, str], indexes: Sequence[Index], others: Sequence[Index] = ()) -> Fields:
    """Works as `find_fields` does, on indexes."""
    fields = {}
    for name, kind in wanted.items():
        if not (texts := {text for table in _tables(indexes) for text in table.column(name)[0]}):
            raise UserError(_describe_absence(name, indexes))
        texts.update(text for table in _tables(others) for text in table.column(name)[0])
        kind = kind or _kind_of(name, texts)
        fields[name] = ObjectField(kind, in_natural_order(texts) if kind == "text" else ())
        _warn_of_rounding(name, texts if kind == "number" else ())
    return fields


def check_field(name: str, kind: str, training: Index, indexes: Sequence[Index]) -> str:
    """Returns a sentence on what a field holds, and raises a UserError if one of `indexes` cannot be coded so."""
    field = _describe_fields({name: kind}, [training], indexes)[name]
    for index in indexes:
        for table in _tables([index]):
            _encode(index, table, name, field, is_trained_on=False)
    places = _tables([training])[0].column(name)[1]
    return f"The field `{name}` is {field}. {(places >= 0).sum():,} of the {len(places):,} training objects have it."


def code_fields(parts: Iterable[Part], fields: Fields, are_trained_on: bool = False) -> None:
    """Makes the datasets in `parts` give their fields in the coding of `fields`.

    Text that `fields` lacks gets the code after the last, which no model predicts. In training it is refused.
    """
    for part in parts:
        for name, own in _declared(part).items():
            if own != fields.get(name, own):
                raise UserError(f"The dataset {part.name!r} has `{name}` as {own}, but the model has {fields[name]}.")
        for each in part.indexed:
            for table in _tables([each.index]):
                columns = {name: _encode(each.index, table, name, fields[name], are_trained_on) for name in table.names}
                each.truth.fields = columns


def _encode(index: Index, table: FieldTable, name: str, field: ObjectField, is_trained_on: bool) -> NDArray[Any]:
    texts, places = table.column(name)
    if len(places) and not texts:
        logger.warning(f"{index.source}: none of its objects has a value for `{name}`.")
    if field.kind != "text":
        return _numbers(index, name, texts, field.kind)[places]
    code_of = {value: code for code, value in enumerate(field.values)}
    if unknown := some_of(repr(text) for text in texts if text not in code_of):
        text = f"{index.source}: `{name}` has values that the model's training did not have: {unknown}."
        if is_trained_on:
            raise UserError(text)
        logger.warning(f"{text} No prediction can equal those.")
    return np.array([*(code_of.get(text, len(code_of)) for text in texts), -1], dtype=np.int64)[places]


def _numbers(index: Index, name: str, texts: list[str], kind: str) -> NDArray[Any]:
    """Returns the flag or the number of each text, followed by the one that stands for no value."""
    values = [math.nan if _is_gap(text) else _parse(text, kind) for text in texts]
    if wrong := [repr(text) for text, value in zip(texts, values, strict=True) if value is None]:
        raise UserError(
            f"{index.source}: `{name}` is a {kind}, but it has the values {some_of(wrong)}. Correct those, or train "
            f"with it as categories: `{name}:text` in {_KEY}."
        )
    numbers = np.array([*values, math.nan], dtype=np.float32)
    return numbers if kind == "number" else np.nan_to_num(numbers, nan=-1).astype(np.int64)


def _kind_of(name: str, texts: set[str]) -> str:
    given = [text for text in texts if not _is_gap(text)]
    if given and all(_parse(text, "flag") is not None for text in given):
        return "flag"
    words = sorted(text for text in given if _parse(text, "number") is None)
    are_few = len(given) - len(words) > max(_MANY_NUMBERS, len(words))
    if words and (are_few or all(map(_WITH_COMMA.fullmatch, words))):
        raise UserError(
            f"{_KEY}: the values of `{name}` look like numbers, but {some_of(map(repr, words))} cannot be read as "
            f"such. Correct those, or write `{name}:text` to read all as categories."
        )
    return "number" if given and not words else "text"


def _is_gap(text: str) -> bool:
    return text.lower() in _GAPS


def _parse(text: str, kind: str) -> float | None:
    """Returns the flag or the number that `text` spells, or None if it spells none."""
    if kind == "flag" and text.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[text.lower()]
    try:
        value = float(text)
    except ValueError:
        return None
    fits = value in (0, 1) if kind == "flag" else abs(value) <= _LARGEST and "_" not in text
    return value if fits else None


def _warn_of_rounding(name: str, texts: Iterable[str]) -> None:
    whole = np.unique([value for text in texts if text.isdecimal() and (value := _parse(text, "number"))])
    if len(np.unique(whole.astype(np.float32))) < len(whole):
        logger.warning(f"Some values of `{name}` become equal in float32. If they are ids, write `{name}:text`.")


def _describe_absence(name: str, indexes: Sequence[Index]) -> str:
    sources = some_of(dict.fromkeys(index.source for index in indexes)) or "the data"
    found = sorted({each for table in _tables(indexes) for each in table.found} - {name})
    hint = suggest(name, found) if found else "Fields are read from COCO's JSON, and CVAT's and Pascal VOC's XML."
    return f"{_KEY}: no object in {sources} has a value for `{name}`. {hint}"


def _declared(part: Part) -> Fields:
    return {
        name: each for one in (*part.nested, part.samples) for name, each in getattr(one, "object_fields", {}).items()
    }


def _indexes(parts: Sequence[Part]) -> list[Index]:
    return [each.index for part in parts for each in part.indexed]


def _tables(indexes: Iterable[Index]) -> list[FieldTable]:
    return [index.shapes.fields for index in indexes if index.shapes and index.shapes.fields]
