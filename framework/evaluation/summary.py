"""An evaluation's results as text."""

import re
from pathlib import Path

from framework.files import scalars_as_json, write_text

Results = dict[str, float | None]

OF_A_CLASS = re.compile(r"((?:.*?/)??(?:(?:bbox|segm|keypoints)/AP|top1))-(.*)", re.DOTALL)
_MAX_CLASSES_SHOWN = 100


def describe_results(results: Results, with_classes: bool = False) -> str:
    """A line for each test set and kind and, `with_classes`, one for each kind's AP by class."""
    lines: dict[str, list[str]] = {}
    for name, value in results.items():
        shown = "n/a" if value is None else format(value, ".4g")
        if not (of_class := OF_A_CLASS.fullmatch(name)):
            lines.setdefault(name.rpartition("/")[0], []).append(f"{name} {shown}")
        elif with_classes and value is not None:
            lines.setdefault(of_class[1], [f"{of_class[1]} by class:"]).append(f"{of_class[2]} {shown}")
    return "\n".join(
        "  ".join(items[: _MAX_CLASSES_SHOWN + 1]) + " ..." * (len(items) > _MAX_CLASSES_SHOWN + 1)
        for items in lines.values()
    )


def is_lower_better(name: str) -> bool:
    """A class may have any word in its name."""
    return not OF_A_CLASS.fullmatch(name) and any(word in name.rpartition("/")[2].lower() for word in ("loss", "error"))


def write_results(folder: Path, results: Results) -> Path:
    write_text(folder / "results.json", scalars_as_json(results, indent=2))
    return folder / "results.json"
