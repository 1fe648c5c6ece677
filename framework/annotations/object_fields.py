"""Collects the further fields of a split's objects, such as `truncated` or `colour`, as text.

Whether a field holds flags, numbers or categories is decided later, from all the splits of a run.
"""

import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework.annotations.index import FieldTable, PackedBytes

ATTRIBUTES = "attributes"
NO_VALUE = ("", "__undefined__")  # CVAT writes the latter for a list from which nothing was chosen

_SCALARS = str | int | float | None


class FieldCollector:
    """Builds a `FieldTable` of the fields `names`, from one record for each object.

    Attributes:
        found: the names of all fields that the records had, for suggestions.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.found = tuple(names), set[str]()
        self._cells, self._places = array("i"), dict[str, int]()

    def add(self, record: Mapping[str, Any]) -> None:
        """Adds an object. A field is a key of `record` or else of its `attributes`, which `attributes.NAME` prefers.

        A value that is a list or a dict raises a ValueError, and adds nothing.
        """
        if not self.names:
            return
        inner = record.get(ATTRIBUTES)
        inner = inner if isinstance(inner, Mapping) else {}
        texts = [_as_text(name, _value_of(name, record, inner)) for name in self.names]
        self._cells.extend(self._places.setdefault(text, len(self._places)) if text else -1 for text in texts)
        self.found.update(record, inner)

    def finish(self) -> FieldTable | None:
        """Returns the table, or None if no fields were asked for."""
        if not self.names:
            return None
        cells = np.array(self._cells, dtype=np.int32).reshape(-1, len(self.names))
        texts = PackedBytes(text.encode(errors="surrogatepass") for text in self._places)
        return FieldTable(list(self.names), cells, texts, sorted(self.found - {ATTRIBUTES}))


def key_of(name: str) -> str:
    """Returns the key by which a file knows a field."""
    return name.removeprefix(f"{ATTRIBUTES}.")


def _value_of(name: str, record: Mapping[str, Any], inner: Mapping[str, Any]) -> Any:
    key = key_of(name)
    first, second = (record, inner) if key == name else (inner, record)
    return second.get(key) if first.get(key) is None else first[key]


def _as_text(name: str, value: Any) -> str:
    """Returns a value as XML would spell it, so that layouts agree, or "" if it is missing."""
    if not isinstance(value, _SCALARS):
        raise ValueError(f"has a {type(value).__name__} as its `{name}`. A field holds one flag, number or text.")
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return "" if text in NO_VALUE else unicodedata.normalize("NFC", text)
