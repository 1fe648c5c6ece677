"""Compares metrics, and stores whether lower or higher is better for each. Nothing here imports torch."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from framework.io.files import write_text

# Matches a per-class metric, such as `bbox/AP-cat`. The groups are the metric and the class name.
OF_A_CLASS = re.compile(r"((?:.*?/)??(?:AP|IoU|top1))-(.*)", re.DOTALL)

Directions = Mapping[str, str]  # `min` or `max`, by metric name

_FILE, _FORMAT = "directions.json", 1


def is_better(value: float, other: float, direction: str) -> bool:
    """Returns whether `value` beats `other`. `direction` is "min" or "max"."""
    return (other - value if direction == "min" else value - other) > 0


def guess_direction(name: str) -> str:
    """Guesses a metric's direction from its name, as format 1 did, for runs that stored no directions.

    Per-class metrics are always "max", since a class name may contain "loss" or "error".
    """
    has_word = any(word in name.rpartition("/")[2].lower() for word in ("loss", "error"))
    return "min" if has_word and not OF_A_CLASS.fullmatch(name) else "max"


def write_directions(folder: Path, directions: Directions) -> None:
    write_text(folder / _FILE, json.dumps({"format": _FORMAT, "directions": dict(directions)}) + "\n")


def read_directions(folder: Path) -> Directions | None:
    """Returns the directions stored in a run's folder, or None if it has no readable file of them."""
    try:
        return dict(json.loads((folder / _FILE).read_bytes())["directions"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
