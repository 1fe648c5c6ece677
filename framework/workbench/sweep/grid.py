"""Reads `--set KEY=A,B`, and names the settings of a sweep."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from framework.config.values import plain
from framework.config.yaml_text import Text
from framework.credentials.masking import is_masked, mask_noted, mask_paths, mask_secrets
from framework.errors import UserError

MOST_RUNS = 10_000

Choice = dict[str, str]  # a value for each key that is varied, as it would be typed

_TOKEN = re.compile(r"""(?<![^\s,:(\[{])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)  # a quoted text, or one character
_LONGEST_FOLDER = 60  # characters, each of up to four bytes


def read_axes(words: Iterable[str]) -> dict[str, list[str]]:
    """Returns the values of each `KEY=A,B`. A comma inside brackets or quotes is part of a value."""
    axes: dict[str, list[str]] = {}
    for word in words:
        key, has_values, text = (part.strip() for part in word.partition("="))
        if not (key and has_values):
            raise UserError(f"--set takes KEY=A,B, as in SOLVER.BASE_LR=0.01,0.1, and not {word!r}.")
        if key in axes:
            raise UserError(f"--set has {key} twice. Give all its values at once: {key}=A,B")
        values, depth = [""], 0
        for token in _TOKEN.findall(text):
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        axes[key] = [value.strip() for value in values]
        if depth:
            raise UserError(f"--set {key}: its brackets do not match. Put the whole of KEY=A,B in quotes.")
        if not all(axes[key]):
            raise UserError(
                f"--set {key} has an empty value. Leave no space after a comma. For none, write null or []."
            )
    return axes


def combinations(axes: Mapping[str, Sequence[str]], runs_each: int) -> list[Choice]:
    """Returns the grid's settings. The last key changes fastest."""
    if (runs := runs_each * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"That grid has {runs:,} runs, and the limit is {MOST_RUNS:,}. Try --search.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def public_value(key: str, text: str) -> Any:
    """Returns a typed value without its secrets. One that had any becomes text, ending in a digest that is its own."""
    value = plain(Text(text))
    masked = mask_secrets({key: mask_noted(value)})[key]  # a checked config has noted its declared secrets
    return value if masked == value else f"{masked}#{digest_of(value)}"


def digest_of(value: Any) -> str:
    """Returns what tells a value from others, whether or not `public_value` has masked it."""
    if isinstance(value, str) and is_masked(value) and (end := re.search(r"#([0-9a-f]{4})$", value)):
        return end[1]
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:4]


def public_text(key: str, text: str) -> str:
    """Returns a value as it was typed, unless it has a secret."""
    value = public_value(key, text)
    return text if value == plain(Text(text)) else value


def label_of(choice: Choice) -> str:
    """Returns a setting's name, such as `BASE_LR=0.1, OPTIMIZER=adam`."""
    return ", ".join(
        f"{_short_key(key, choice)}={mask_paths(public_text(key, text), keeps_relative=True)}"
        for key, text in choice.items()
    )


def folder_name(label: str) -> str:
    """Returns a name that is one folder on any system, and needs no quotes in a shell."""
    return re.sub(r"[^\w.=,+-]+", "_", label.replace(", ", ","))[:_LONGEST_FOLDER].strip(".-") or "_"


def _short_key(key: str, keys: Iterable[str]) -> str:
    """Returns the shortest end of a key that says what it is, and that none of the others has."""
    parts = key.split(".")
    for start in reversed(range(len(parts))):
        end = ".".join(parts[start:])
        is_telling = parts[start] not in ("NAME", "ARGS", "ENABLED") and not parts[start].isdecimal()
        if is_telling and sum(f".{other}".endswith(f".{end}") for other in keys) == 1:
            return end
    return key
