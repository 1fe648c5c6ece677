"""Reads the file of `--search`: the ranges and choices to explore, and how many trials to run."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.values import convert, guess, plain
from framework.config.yaml_text import Section, Text, read_yaml
from framework.errors import UserError, suggest
from framework.workbench.sweep.grid import MOST_RUNS

_RANGE = "{LOW: 1e-4, HIGH: 0.1, LOG: true}"


@dataclass(frozen=True)
class Range:
    """Holds the numbers from `low` to `high`. With `is_log`, each factor of ten is as likely as the next."""

    low: float
    high: float
    is_log: bool


@dataclass(frozen=True)
class SearchFile:
    """Holds a search. `space` has a range for each key, or its choices as they would be typed.

    Attributes:
        random_trials: the first trials, whose values are random, and which are not stopped early.
    """

    space: dict[str, Range | list[str]]
    trials: int
    random_trials: int
    stops_early: bool


def read_search_file(path: Path) -> SearchFile:
    content = read_yaml(path)
    if not isinstance(content, Section):
        raise UserError(f"{path}: a search is a mapping, such as `SPACE: {{SOLVER.BASE_LR: {_RANGE}}}`.")
    _refuse_unknown(content, ("SPACE", "TRIALS", "RANDOM_TRIALS", "STOP_EARLY"))
    space = content.get("SPACE")
    if not (space and isinstance(space, Section)):
        raise UserError(f"{path}: SPACE has to map each key to a list of choices, or to a range such as {_RANGE}.")
    search = SearchFile(
        _read_space(space, ""),
        _get(content, "TRIALS", int, 20),
        _get(content, "RANDOM_TRIALS", int, 5),
        _get(content, "STOP_EARLY", bool, True),
    )
    for name, count in (("TRIALS", search.trials), ("RANDOM_TRIALS", search.random_trials)):
        if not 1 <= count <= MOST_RUNS:
            raise UserError(f"{content.origins[name]}: {name} is from 1 to {MOST_RUNS:,}, not {count}.")
    return search


def _read_space(section: Section, prefix: str) -> dict[str, Range | list[str]]:
    """Returns the entries by their dotted keys, which may be nested as in a config."""
    space: dict[str, Range | list[str]] = {}
    for name, given in section.items():
        key, where, value = f"{prefix}{name}", section.origins[name], guess(given)
        entries: dict[str, Range | list[str]]
        if value and isinstance(value, list):
            entries = {key: list(dict.fromkeys(map(_as_typed, value)))}
        elif isinstance(value, Section) and {"LOW", "HIGH"} & {str(each).upper() for each in value}:
            entries = {key: _read_range(value, f"{where}: {key}")}
        elif value and isinstance(value, Section):
            entries = _read_space(value, f"{key}.")
        else:
            raise UserError(f"{where}: {key} takes a list of choices, as in [0.01, 0.1], or a range such as {_RANGE}.")
        if twice := entries.keys() & space.keys():
            raise UserError(f"{where}: {min(twice)} is given twice. Keep one.")
        space |= entries
    return space


def _read_range(section: Section, where: str) -> Range:
    _refuse_unknown(section, ("LOW", "HIGH", "LOG"))
    low, high = (_get(section, name, int | float, math.nan) for name in ("LOW", "HIGH"))
    if not -math.inf < low < high < math.inf:
        raise UserError(f"{where} needs a LOW and a higher HIGH, as in {_RANGE}.")
    if (is_log := _get(section, "LOG", bool, False)) and low <= 0:
        raise UserError(f"{where} has LOG, so its LOW has to be above 0.")
    return Range(low, high, is_log)


def _as_typed(value: Any) -> str:
    is_bare = isinstance(value, Text) or (isinstance(value, str) and value and guess(Text(value)) == value)
    return str(value) if is_bare else json.dumps(plain(value), ensure_ascii=False)


def _refuse_unknown(section: Section, names: tuple[str, ...]) -> None:
    for name in section:
        if name not in names:
            advice = "The keys to explore go under SPACE." if "." in str(name) else suggest(str(name), names)
            raise UserError(f"{section.origins[name]}: {name} is not a key here. {advice}")


def _get(section: Section, name: str, kind: Any, default: Any) -> Any:
    try:
        return convert(section[name], kind) if name in section else default
    except ValueError as error:
        raise UserError(f"{section.origins[name]}: {name}: {error}") from None
