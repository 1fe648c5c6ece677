"""summary.json, which a sweep writes and the report reads. Nothing here imports torch."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from framework.errors import UserError
from framework.io.files import write_text

SUMMARY, RECORD = "summary.json", ".sweep.json"

Scored = tuple[int | None, Mapping[str, float | None]]  # a run's fold, if it has one, and its results


class Entry(msgspec.Struct):
    """Summarises one setting. Its runs' folders are relative to the sweep's.

    Attributes:
        settings: the value of each key that is varied.
        runs: the finished runs, over which `mean` and `std` are taken. With folds, those are over the folds' means.
        mean, std: by result. Both are None if any run lacks the result, and `std` also for a single run.
        left_out: each other run's state: `failed`, `stopped` by a search, `unfinished`, or `different`.
    """

    label: str
    settings: dict[str, Any]
    runs: list[str]
    mean: dict[str, float | None]
    std: dict[str, float | None]
    left_out: dict[str, str]


def summarise(label: str, settings: dict[str, Any], runs: Mapping[str, Scored], left_out: dict[str, str]) -> Entry:
    """Returns the entry of a setting, given its finished runs by their folders."""
    entry = Entry(label, settings, list(runs), {}, {}, left_out)
    for name in dict.fromkeys(name for _, results in runs.values() for name in results):
        values = list(values_of_all(runs.values(), name).values())
        entry.mean[name] = statistics.fmean(values) if values else None
        entry.std[name] = statistics.stdev(values) if len(values) > 1 else None
    return entry


def values_of_all(runs: Iterable[Scored], name: str) -> dict[int, float]:
    """Returns a result's mean on each fold or, without folds, its value in each run, by number.

    There are none if any run lacks the result: the mean of the others would flatter.
    """
    values = defaultdict(list)
    for number, (fold, results) in enumerate(runs):
        if (value := results.get(name)) is None:
            return {}
        values[number if fold is None else fold].append(value)
    return {number: statistics.fmean(each) for number, each in values.items()}


def write_summary(folder: Path, entries: list[Entry]) -> None:
    write_text(folder / SUMMARY, msgspec.json.format(msgspec.json.encode(entries), indent=2).decode() + "\n")


def is_sweep(folder: Path) -> bool:
    """Tells whether this is a sweep's folder. A copy may have lost the hidden record, and so that is not needed."""
    try:
        return (folder / RECORD).is_file() or bool(read_summary(folder))
    except UserError:
        return False


def read_summary(folder: Path) -> list[Entry]:
    try:
        return msgspec.json.decode((folder / SUMMARY).read_text(encoding="utf-8-sig"), type=list[Entry])
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{folder / SUMMARY} cannot be read ({error}). The sweep's command writes it again.") from None
