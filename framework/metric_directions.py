"""The names of an evaluation's results, and whether lower or higher is better for each. Nothing here imports torch."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from framework.io.files import write_text

OF_A_CLASS = re.compile(r"((?:.*?/)??(?:(?:bbox|segm|keypoints)/AP|top1))-(.*)", re.DOTALL)

Directions = Mapping[str, str]  # `min` or `max`, by the result's name

_FILE, _FORMAT = "directions.json", 1


def is_better(value: float, other: float, direction: str, margin: float = 0.0) -> bool:
    return (other - value if direction == "min" else value - other) > margin


def guess_direction(name: str) -> str:
    """Returns what format 1 went by, for its runs and folders. A class may have any word in its name."""
    has_word = any(word in name.rpartition("/")[2].lower() for word in ("loss", "error"))
    return "min" if has_word and not OF_A_CLASS.fullmatch(name) else "max"


def write_directions(folder: Path, directions: Directions) -> None:
    write_text(folder / _FILE, json.dumps({"format": _FORMAT, "directions": dict(directions)}) + "\n")


def read_directions(folder: Path) -> Directions | None:
    """Returns None for a folder that has no such file."""
    try:
        return dict(json.loads((folder / _FILE).read_bytes())["directions"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
