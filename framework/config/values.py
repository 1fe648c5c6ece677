"""Converts a value from YAML, the command line or Python to the type of the key or parameter that receives it."""

import enum
import numbers
import os
import re
import reprlib
import types
from collections import abc
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from framework.config.yaml_text import Text, parse_yaml
from framework.errors import UserError, suggest

_NULLS = ("null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_INTEGER = re.compile(r"[-+]?\d{1,40}(_\d{3})*")
_REAL = re.compile(r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,3})?|\.?inf)", re.IGNORECASE)
_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection)


class _IntWithText(int):
    text: str


class _FloatWithText(float):
    text: str


def guess(value: Any) -> Any:
    """Parses unquoted `Text` as None, a bool, a number, a list, a mapping or a string. Other values pass unchanged.

    A number keeps its original spelling in `text`, in case its key turns out to want a string, such as `007`.
    """
    if not isinstance(value, Text):
        return value
    if value in _NULLS:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _INTEGER.fullmatch(value) or _REAL.fullmatch(value):
        number = (
            _IntWithText(value) if _INTEGER.fullmatch(value) else _FloatWithText(value.lower().replace(".inf", "inf"))
        )
        number.text = str(value)
        return number
    # Detectron2's configs write lists as Python tuples.
    listed = f"[{value[1:-1]}]" if value.startswith("(") and value.endswith(")") else str(value)
    if listed[:1] + listed[-1:] in ("[]", "{}", '""', "''"):
        with suppress(UserError):
            return parse_yaml(listed)
    return str(value)


def plain(value: Any) -> Any:
    """Converts a value to the built-in types that YAML, JSON and a weights-only `torch.load` all accept."""
    value = guess(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, abc.Mapping):
        return {key if type(key) is int else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value))
    raise ValueError(f"a config holds numbers, text, lists and mappings, not {type(value).__name__}.")


def convert(value: Any, kind: Any) -> Any:
    """Converts a value to the type annotation `kind`, or raises a ValueError that says what was expected."""
    origin, members = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType):
        return _to_union(value, members)
    if origin is Literal:
        return _to_choice(value, {str(member): member for member in members})
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return _to_choice(value, {str(member.value): member for member in origin} | dict(origin.__members__))
    if origin in _SEQUENCES:
        return _to_sequence(value, origin, members)
    if origin in (dict, abc.Mapping):
        return _to_mapping(value, *(members or (Any, Any)))
    return _SCALARS.get(origin, plain)(value)


def _expected(what: str, value: Any) -> ValueError:
    shown = "an empty value" if value is None else reprlib.repr(str(value) if isinstance(value, str) else plain(value))
    return ValueError(f"expected {what}, not {shown}.")


def _to_bool(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise _expected("true or false", value)
    return _BOOLEANS[str(value).lower()]


def _to_number(value: Any, what: str) -> Any:
    number = guess(Text(value.strip())) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number != number:
        raise _expected(what, value)
    return number


def _to_int(value: Any) -> int:
    number = _to_number(value, "a whole number")
    if not float(number).is_integer():
        raise _expected("a whole number", value)
    return int(Decimal(number.text)) if isinstance(number, _FloatWithText) else int(number)


def _to_float(value: Any) -> float:
    return float(_to_number(value, "a number"))


def _to_int_or_float(value: Any) -> float:
    return plain(_to_number(value, "a number"))


def _to_str(value: Any) -> str:
    if isinstance(value, _IntWithText | _FloatWithText):
        return value.text
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Real):
        raise _expected("text (put it in quotes)", value)
    parsed = guess(value)
    return str(parsed if isinstance(parsed, str) else value)


def _to_path(value: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(_to_str(value))))


_SCALARS: dict[Any, abc.Callable[[Any], Any]] = {
    bool: _to_bool,
    int: _to_int,
    float: _to_float,
    numbers.Number: _to_int_or_float,
    numbers.Real: _to_int_or_float,
    str: _to_str,
    Path: _to_path,
}


def _to_choice(value: Any, choices: dict[str, Any]) -> Any:
    text = str(value)
    for name, choice in sorted(choices.items(), key=lambda item: item[0] != text):
        if name.lower() == text.lower():
            return choice
    raise ValueError(f"{text!r} is not one of {', '.join(choices)}. {suggest(text, choices)}")


def _to_sequence(value: Any, origin: Any, members: tuple[Any, ...]) -> Any:
    items = guess(value)
    if items is None:
        raise _expected("a list", value)
    if not isinstance(items, list | tuple):
        items = [value]
    if origin is tuple and members and members[-1] is not Ellipsis:
        if len(items) != len(members):
            raise _expected(f"a list of {len(members)} values", value)
        return tuple(map(convert, items, members))
    container = origin if origin in (tuple, set, frozenset) else list
    return container(convert(item, members[0] if members else Any) for item in items)


def _to_mapping(value: Any, key_kind: Any, item_kind: Any) -> dict[Any, Any]:
    mapping = guess(value)
    if not isinstance(mapping, abc.Mapping):
        raise _expected("a mapping", value)
    return {convert(key, key_kind): convert(item, item_kind) for key, item in mapping.items()}


def _to_union(value: Any, members: tuple[Any, ...]) -> Any:
    parsed = guess(value)
    if Any in members or (parsed is None and type(None) in members):
        return plain(parsed)

    def matches_exactly(member: Any) -> bool:
        origin = get_origin(member) or member
        if isinstance(parsed, list | tuple):
            return origin in _SEQUENCES
        return origin is (Path if Path in members and isinstance(parsed, str) else type(plain(parsed)))

    def preference(member: Any) -> tuple[bool, bool]:
        """Orders the members to try. A single value is wrapped in a list only if no other member accepts it."""
        return not matches_exactly(member), (get_origin(member) or member) in _SEQUENCES

    errors = []
    for member in sorted(filter(_is_convertible, members), key=preference):
        try:
            return convert(value, member)
        except ValueError as error:
            errors.append(error)
    words = [word for member in members if get_origin(member) is Literal for word in get_args(member)]
    if errors and words and " is not one of " not in str(errors[0]):
        raise ValueError(f"{errors[0]} It may also be {' or '.join(map(str, words))}.")
    if errors:
        raise errors[0]
    return plain(value)


def _is_convertible(kind: Any) -> bool:
    origin = get_origin(kind) or kind
    return origin in (*_SCALARS, *_SEQUENCES, Literal, dict, abc.Mapping) or isinstance(origin, enum.EnumType)
