"""An evaluation's results as text."""

from collections import defaultdict
from pathlib import Path

from framework.io.files import scalars_as_json, write_text
from framework.metric_directions import OF_A_CLASS

Results = dict[str, float | None]

_MOST_CLASSES_SHOWN = 12


def describe_results(results: Results, with_classes: bool = False) -> str:
    """Returns a line for each test set and kind and, `with_classes`, one with each kind's best and worst classes."""
    lines: dict[str, list[str]] = defaultdict(list)
    classes: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for name, value in results.items():
        if not (of_class := OF_A_CLASS.fullmatch(name)):
            lines[name.rpartition("/")[0]].append(f"{name} {'n/a' if value is None else format(value, '.4g')}")
        elif with_classes and value is not None:
            classes[of_class[1]].append((value, of_class[2]))
    texts = ["  ".join(items) for items in lines.values()]
    for metric, scores in classes.items():
        left_out, half = len(scores) - _MOST_CLASSES_SHOWN, _MOST_CLASSES_SHOWN // 2
        shown = [f"{name} {value:.4g}" for value, name in (sorted(scores, reverse=True) if left_out > 0 else scores)]
        shown = [*shown[:half], f"... {left_out} more ...", *shown[-half:]] if left_out > 0 else shown
        texts.append("  ".join([f"{metric} by class:", *shown]))
    return "\n".join(texts)


def write_results(folder: Path, results: Results) -> Path:
    """Writes results.json, and returns its path."""
    write_text(folder / "results.json", scalars_as_json(results, indent=2))
    return folder / "results.json"
