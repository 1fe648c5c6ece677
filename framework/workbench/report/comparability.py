"""Tells whether two runs were scored on the same data, without which their results do not compare."""

from typing import Any

from framework.io.credentials import mask_paths
from framework.workbench.report.runs import Run

_LOCATION = ("DATASETS.ROOT", "DATASETS.TEST", "DATASETS.HOLDOUT", "DATASETS.HOLDOUT_SEED")


def is_comparable(run: Run, other: Run, result: str) -> bool:
    """Tells whether both have the result, from the same test set."""
    if run.results.get(result) is None or other.results.get(result) is None:
        return False
    prefixes = (prefix for prefix in (*run.worst, *other.worst) if result.startswith(prefix))
    return has_same_test_set(run, other, max(prefixes, key=len, default=""))


def has_same_test_set(run: Run, other: Run, prefix: str) -> bool:
    """Tells whether nothing that is known of both runs' test sets differs. `prefix` is that of the set's results."""
    # The images' identity is the better witness, since data may have moved.
    has_identity = prefix in run.worst and prefix in other.worst
    own, others = (_facts(each, prefix, has_identity) for each in (run, other))
    return all(own[name] == others[name] for name in own.keys() & others.keys())


def _facts(run: Run, prefix: str, has_identity: bool) -> dict[object, Any]:
    if not has_identity:
        return _classes(run, prefix) | {key: run.settings[key] for key in _LOCATION if run.settings}
    facts: dict[object, Any] = {"identity": run.worst[prefix].identity}
    # The identity goes by the files' names. Two datasets may share those, or one may alter its images by an argument.
    test_sets = run.settings.get("DATASETS.TEST")
    first = test_sets[0] if test_sets and isinstance(test_sets, list) and not prefix else None
    if isinstance(first, dict) and isinstance(first.get("ARGS"), dict):
        for name, value in first["ARGS"].items():
            if value == mask_paths(value):
                facts[str(first.get("NAME")), name] = value
    return facts | _classes(run, prefix)


def _classes(run: Run, prefix: str) -> dict[object, Any]:
    """Returns the class names of each of the test set's results that are given by class."""
    others = tuple(each for each in run.worst if each and each != prefix)
    return {name: each for name, each in run.classes.items() if name.startswith(prefix) and not name.startswith(others)}
