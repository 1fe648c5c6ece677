"""Reads a pickle of plain values and arrays of numbers, without running any code that it names."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from framework.errors import UserError

_MAX_BYTES = 2**31


class _Dtype:
    """Replaces NumPy's dtype, whose own unpickling can make arrays of pointers."""

    def __init__(self, name: str | bytes, *flags: object) -> None:
        self.name = _text(name)
        if not re.fullmatch(r"[iu][1248]|f[248]", self.name):
            raise ValueError(f"it holds an array of {self.name}, not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.name = {">": ">", "<": "<"}.get(_text(state[1]), "") + self.name


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.values: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(content, dtype.name).reshape(shape, order=order)


_SAFE_REPLACEMENTS = {
    "dtype": _Dtype,
    "ndarray": _Array,
    "_reconstruct": _Array,
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C").item(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _SAFE_REPLACEMENTS:
            return _SAFE_REPLACEMENTS[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: text.encode("latin-1")
        raise ValueError(f"it holds a Python object ({module}.{name}), and loading that could run any code")


def read_pickled_dict(path: Path) -> dict[str, Any]:
    """Returns the pickled dict. Its keys, and those of dicts in it, become `str`, even if Python 2 wrote them."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES:,} bytes")
        with path.open("rb") as file:
            content = _Unpickler(file, encoding="bytes").load()
        if not isinstance(content, dict):
            raise ValueError("it holds no dict")
        return _unwrap(content)
    except Exception as error:  # what a damaged pickle raises depends on the byte at which it goes wrong
        raise UserError(f"{path} cannot be read: {error or type(error).__name__}. Fetch it again.") from None


def _unwrap(content: dict[Any, Any], depth: int = 1) -> dict[str, Any]:
    """Returns a dict with arrays in place of their placeholders, in it and in the dicts `depth` levels below."""
    values = (_unwrap(each, depth - 1) if depth and isinstance(each, dict) else each for each in content.values())
    return {
        _text(key): each.values if isinstance(each, _Array) else each for key, each in zip(content, values, strict=True)
    }


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
