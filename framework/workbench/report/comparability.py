"""Tells whether two runs were scored on the same data, without which their results do not compare."""

from typing import Any

from framework.checkpoint.provenance_file import Digests, differing_digests
from framework.credentials.masking import is_masked, mask_paths
from framework.workbench.report.runs import Run

_LOCATION = ("DATASETS.ROOT", "DATASETS.TEST", "DATASETS.HOLDOUT", "DATASETS.HOLDOUT_SEED")


def is_comparable(run: Run, other: Run, result: str) -> bool:
    """Tells whether both have the result, from the same test set."""
    if run.results.get(result) is None or other.results.get(result) is None:
        return False
    return has_same_test_set(run, other, _prefix_of(run, other, result))


def goes_by_names(run: Run, other: Run, result: str) -> bool:
    """Tells whether the names of their test images are known, but nothing shows that the pixels and labels agree."""
    prefix = _prefix_of(run, other, result)
    own, others = _digests(run, other, prefix)
    return prefix in run.worst and prefix in other.worst and not (own.keys() & others.keys()) - {"labels"}


def has_same_test_set(run: Run, other: Run, prefix: str) -> bool:
    """Tells whether nothing that is known of both runs' test sets differs. `prefix` is that of the set's results."""
    # The best witness that both have decides, since data may have moved or been renamed.
    own, others = _digests(run, other, prefix)
    if not own.keys() & others.keys():
        if prefix not in run.worst or prefix not in other.worst:
            return _agree(*(_classes(each, prefix) | _location(each) for each in (run, other)))
        own, others = ({"names": each.worst[prefix].identity} for each in (run, other))
    return not differing_digests(own, others) and _agree(
        *(_classes(each, prefix) | _arguments(each, prefix) for each in (run, other))
    )


def _prefix_of(run: Run, other: Run, result: str) -> str:
    return max((prefix for prefix in (*run.prefixes, *other.prefixes) if result.startswith(prefix)), key=len)


def _digests(run: Run, other: Run, prefix: str) -> tuple[Digests, Digests]:
    """Returns those of each run's digests of a test set by which the two can be compared."""
    own, others = (each.provenance.test_sets.get(prefix, {}) for each in (run, other))
    if "content" in own and "content" in others:
        return own | {"fingerprint": ""}, others | {"fingerprint": ""}
    # A fingerprint changes with the fields that the model reads, so then it says nothing of the data.
    if own != others and _further_fields(run, prefix) != _further_fields(other, prefix):
        return {}, {}
    return own, others


def _further_fields(run: Run, prefix: str) -> list[bool]:
    return [f"{prefix}{kind}/AP" in run.results for kind in ("segm", "keypoints")]


def _agree(own: dict[object, Any], others: dict[object, Any]) -> bool:
    return all(own[name] == others[name] for name in own.keys() & others.keys())


def _location(run: Run) -> dict[object, Any]:
    return {key: run.settings[key] for key in _LOCATION if run.settings}


def _arguments(run: Run, prefix: str) -> dict[object, Any]:
    """Returns the dataset's arguments but for paths, since it may alter its images by one as it loads them."""
    choice = run.test_sets.get(prefix, {})
    arguments = choice["ARGS"] if isinstance(choice.get("ARGS"), dict) else {}
    name = str(choice.get("NAME"))
    return {(name, key): value for key, value in arguments.items() if not is_masked(mask_paths(value))}


def _classes(run: Run, prefix: str) -> dict[object, Any]:
    """Returns the class names of each of the test set's results that are given by class."""
    others = tuple(each for each in run.prefixes if each and each != prefix)
    return {name: each for name, each in run.classes.items() if name.startswith(prefix) and not name.startswith(others)}
