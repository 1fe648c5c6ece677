"""Compares each run's results with the baseline's.

A result's baseline is the first run that has it. So among classifiers and detectors, each task has its own.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from framework.metric_directions import is_better
from framework.workbench.report.runs import Run
from framework.workbench.report.scalars import of_a_class

_MOST_CLASSES = 200
_IN_PERCENT = re.compile(r"(.*/)?(top[15]|mean_class_top1|m?A[PR]\w*|(macro_)?F1|mIoU|pixel_accuracy)")


@dataclass(frozen=True)
class Cell:
    """Holds a run's value of one result, and its `change` from the baseline's.

    `outcome` is `better`, `worse`, `level`, `other` for a result with no direction, or empty with nothing to compare.
    """

    value: float | None
    change: float | None = None
    outcome: str = ""
    is_percent: bool = False

    def text(self, number: float, sign: str = "") -> str:
        """Formats a value of this result or, with `sign`, a change in it. A change is never rounded to zero."""
        if self.is_percent:
            return format(number, f"{sign}.1g" if sign and 0 < abs(number) < 0.005 else f"{sign}.2f")
        return format(number, f"{sign},.0f" if 1e4 <= abs(number) < 1e12 else f"{sign}.4g")


@dataclass(frozen=True)
class Verdict:
    """Holds a run's main result, and how it compares with the baseline's.

    Attributes:
        best: the (step, value) of an earlier evaluation that was better than the latest.
        baseline_then: what the baseline had at the step of this run's latest evaluation, if it has gone on since.
    """

    run: Run
    metric: str = ""
    cell: Cell = Cell(None)
    baseline: Run | None = None
    best: tuple[int, float] | None = None
    baseline_then: float | None = None

    @property
    def relation(self) -> str:
        """A phrase such as `beats base by 2.50`."""
        if not self.baseline:
            return ""
        verb = {"better": "beats", "worse": "trails", "level": "ties with", "other": "differs from"}[self.cell.outcome]
        margin = f" by {self.cell.text(self.cell.change, '+')[1:]}" if self.cell.change else ""
        is_open = any(run.is_trained and not run.is_finished for run in (self.run, self.baseline))
        return f"{verb} {self.baseline.name}{margin}{' so far' if is_open else ''}"

    @property
    def sentence(self) -> str:
        if self.cell.value is None:
            return f"{self.run.name}: no result"
        own = f"{self.run.name}: {self.metric} {self.cell.text(self.cell.value)}"
        return f"{own}, which {self.relation}" if self.baseline else own

    @property
    def notes(self) -> list[str]:
        if not self.baseline:
            return self.run.notes
        prefix = max((each for each in self.run.worst if self.metric.startswith(each)), key=len, default="")
        identities = {run.worst[prefix].identity for run in (self.run, self.baseline) if prefix in run.worst}
        doubt = f"Its test set is not that of {self.baseline.name}, so their results may not compare."
        return [doubt, *self.run.notes] if len(identities) > 1 else self.run.notes


@dataclass(frozen=True)
class Table:
    """Holds results by name, with a cell for each of `runs`. `left_out` counts the rows that there was no room for."""

    title: str
    runs: list[Run]
    rows: dict[str, list[Cell]]
    left_out: int = 0


def verdicts(runs: Sequence[Run]) -> list[Verdict]:
    return [_verdict(run, runs[:number]) for number, run in enumerate(runs)]


def result_tables(runs: Sequence[Run]) -> list[Table]:
    """Returns a table for each test set and kind of result, such as `bbox`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for run in runs for name in _overall(run)):
        groups[name.rpartition("/")[0]].append(name)
    return [_table(title, {name: name for name in names}, runs) for title, names in groups.items()]


def class_tables(runs: Sequence[Run]) -> list[Table]:
    """Returns the per-class results. The classes where the last run fell most come first, or else its weakest."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in dict.fromkeys(name for run in runs for name, value in run.results.items() if value is not None):
        if parts := of_a_class(name):
            groups[parts[0]][parts[1]] = name
    tables = []
    for title, names in groups.items():
        table = _table(title, names, runs)
        rows = sorted(table.rows.items(), key=lambda row: (row[1][-1].change or 0, row[1][-1].value or 0))
        left_out = max(0, len(rows) - _MOST_CLASSES)
        del rows[_MOST_CLASSES // 2 : _MOST_CLASSES // 2 + left_out]
        tables.append(Table(title, table.runs, dict(rows), left_out))
    return tables


def _table(title: str, names: dict[str, str], runs: Sequence[Run]) -> Table:
    having = [run for run in runs if any(run.results.get(name) is not None for name in names.values())]
    return Table(title, having, {label: _cells(name, having) for label, name in names.items()})


def _cells(name: str, runs: Sequence[Run]) -> list[Cell]:
    cells: list[Cell] = []
    baseline, direction = None, _direction(name, runs)
    is_percent = bool(_IN_PERCENT.fullmatch(name) or of_a_class(name))
    for value in (run.results.get(name) for run in runs):
        if value is None or baseline is None:
            cells.append(Cell(value, is_percent=is_percent))
            baseline = value if baseline is None else baseline
        else:
            # The same sum in another order differs in its last digits.
            change = 0.0 if abs(value - baseline) <= 1e-9 * abs(baseline) else value - baseline
            judged = "better" if is_better(value, baseline, direction or "") else "worse"
            outcome = "level" if not change else judged if direction else "other"
            cells.append(Cell(value, change, outcome, is_percent))
    return cells


def _direction(name: str, runs: Sequence[Run]) -> str | None:
    """Returns `min` or `max`, preferring a run whose evaluators declare it to an older one that guesses by name."""
    return next(
        filter(None, (run.direction(name) for run in sorted(runs, key=lambda run: run.directions is None))), None
    )


def _overall(run: Run) -> list[str]:
    return [name for name, value in run.results.items() if value is not None and not of_a_class(name)]


def _headline(run: Run) -> str:
    """Returns the name of the result that picks the run's model_best.pth."""
    chosen = run.settings.get("TEST.BEST_METRIC", "")
    return chosen if run.results.get(chosen) is not None else next(iter(_overall(run)), "")


def _verdict(run: Run, earlier: Sequence[Run]) -> Verdict:
    """Compares by the baseline's main result, or else by one that both have, such as box AP if only one has masks."""
    metric, baseline = _headline(run), None
    if not metric:
        return Verdict(run)
    for other in earlier:
        for name in (_headline(other), metric, *_overall(other)):
            if baseline is None and None not in (run.results.get(name), other.results.get(name)):
                metric, baseline = name, other
    cell, best = _cells(metric, [baseline, run] if baseline else [run])[-1], None
    if (curve := run.scalars.curves.get(f"val/{metric}")) and run.direction(metric):
        best = curve.lowest if run.direction(metric) == "min" else curve.highest
        best = best if best[1] != cell.value and best[0] < run.scalars.evaluated_at else None
    then = _earlier(baseline, metric, run.scalars.evaluated_at) if baseline else None
    return Verdict(run, metric, cell, baseline, best, then)


def _earlier(run: Run, metric: str, step: int) -> float | None:
    curve = run.scalars.curves.get(f"val/{metric}")
    if curve is None or step >= run.scalars.evaluated_at:
        return None
    return next(iter(curve.means[(curve.steps == step) & (curve.lows == curve.highs)].tolist()), None)
