"""Reads metrics.jsonl as curves, whose size does not grow with the run."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.metric_directions import OF_A_CLASS

_MOST_POINTS = 300
_LARGEST = 1e100  # matplotlib's arithmetic overflows on an axis near the largest float

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """Holds one scalar's points.

    A point stands for one line or, in a long run, for several: their mean, lowest and highest values.
    `lowest` and `highest` are the (step, value) of the whole run's.
    """

    steps: Values
    means: Values
    lows: Values
    highs: Values
    lowest: tuple[int, float]
    highest: tuple[int, float]


@dataclass(frozen=True)
class Scalars:
    """Holds a run's curves. `step` is the last line's, and `evaluated_at` the last evaluation's. Lines count from 1."""

    curves: dict[str, Curve] = field(default_factory=dict)
    step: int = 0
    evaluated_at: int = 0
    damaged_lines: list[int] = field(default_factory=list)
    losses: set[str] = field(default_factory=set)


def of_a_class(name: str) -> tuple[str, str] | None:
    """Returns the metric and the class, if this is one class's result."""
    match = OF_A_CLASS.fullmatch(name)
    return (match[1], match[2]) if match else None


def read_scalars(file: Path) -> Scalars:
    tables, damaged = _tables(file)
    parts: dict[str, list[tuple[Values, Values]]] = defaultdict(list)
    step = evaluated_at = 0
    losses: set[str] = set()
    for names, numbers in tables.items():
        columns = dict(zip(names, np.frombuffer(numbers).reshape(-1, len(names)).T, strict=True))
        steps = columns.pop("iter")
        step = max(step, last := int(steps.max()))
        evaluated_at = max(evaluated_at, last * any(name.startswith("val/") for name in names))
        losses.update(_parts_of_total(columns))
        for name, values in columns.items():
            if name != "epoch" and not (name.startswith("val/") and of_a_class(name)):
                parts[name].append((steps, values))
    curves = {name: _curve(*map(np.concatenate, zip(*pieces, strict=True))) for name, pieces in parts.items()}
    return Scalars({name: curve for name, curve in curves.items() if curve}, step, evaluated_at, damaged, losses)


def _parts_of_total(columns: dict[str, Values]) -> list[str]:
    """Returns the names of the model's losses: the scalars that follow total_loss in a line, and add up to it."""
    if "total_loss" not in columns:
        return []
    names, rest = list(columns), float(columns["total_loss"][-1])
    after, tolerance = names[names.index("total_loss") + 1 :], 1e-9 * abs(rest)
    for count, name in enumerate(after, 1):
        if abs(rest := rest - float(columns[name][-1])) <= tolerance:
            return after[:count]
    return []


def _tables(file: Path) -> tuple[dict[tuple[str, ...], "array[float]"], list[int]]:
    """Returns a flat table for each set of keys, at eight bytes a value, and the numbers of the damaged lines."""
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    damaged, decode = [], msgspec.json.Decoder(dict[str, Any]).decode
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                scalars = decode(line)
                if not 0 <= scalars["iter"] < 2**53:
                    raise ValueError
                try:
                    tables[tuple(scalars)].fromlist([*scalars.values()])
                except (TypeError, OverflowError):
                    numbers = [value if _is_number(value) else np.nan for value in scalars.values()]
                    tables[tuple(scalars)].fromlist(numbers)
            except (ValueError, KeyError, TypeError, RecursionError):
                if line.strip() and line.endswith("\n"):  # else the run is still writing it
                    damaged.append(number)
    return tables, damaged


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _curve(steps: Values, values: Values) -> Curve | None:
    kept = np.flatnonzero(np.abs(values) < _LARGEST)
    if not len(kept):
        return None
    kept = kept[np.argsort(steps[kept], kind="stable")]
    steps, values = steps[kept], values[kept]
    starts = np.linspace(0, len(kept), min(len(kept), _MOST_POINTS), endpoint=False).round().astype(np.int64)
    counts = np.diff(starts, append=len(kept))
    lowest, highest = ((int(steps[place]), float(values[place])) for place in (values.argmin(), values.argmax()))
    return Curve(
        np.add.reduceat(steps, starts) / counts,
        np.add.reduceat(values, starts) / counts,
        np.minimum.reduceat(values, starts),
        np.maximum.reduceat(values, starts),
        lowest,
        highest,
    )
