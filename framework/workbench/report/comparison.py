"""Compares each setting's results with the baseline's, and judges which differences are more than seeds would make.

A result's baseline is the first setting that has it, on the same test set. So among classifiers and detectors, or
among datasets, each has its own.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from framework.errors import UserError, suggest
from framework.metric_directions import is_better
from framework.workbench.report.comparability import goes_by_names, is_comparable
from framework.workbench.report.scalars import of_a_class
from framework.workbench.report.seeds import Setting
from framework.workbench.report.significance import ERROR_RATE, difference_interval

_MOST_CLASSES = 200
_IN_PERCENT = re.compile(r"(.*/)?(top[15]|mean_class_top1|m?A[PR]\w*|(macro_)?F1|mIoU|pixel_accuracy)")


@dataclass(frozen=True)
class Cell:
    """Holds a setting's value of one result, and its `change` from the baseline's.

    Attributes:
        value, std, count: the mean, the sample's standard deviation and the number of its seeds.
        outcome: the change's direction: `better`, `worse`, `level`, `other` for a result that has none, or empty
            with nothing to compare.
        interval: the change's confidence interval, if it was tested.
    """

    value: float | None
    std: float | None = None
    count: int = 0
    is_percent: bool = False
    baseline: Setting | None = None
    change: float | None = None
    outcome: str = ""
    interval: tuple[float, float] | None = None

    @property
    def is_real(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    @property
    def spread(self) -> str:
        return "" if self.std is None else self.text(self.std)

    @property
    def seeds(self) -> str:
        return f"{self.count} seed{'' if self.count == 1 else 's'}"

    def text(self, number: float, sign: str = "") -> str:
        """Formats a value of this result or, with `sign`, a change in it. A change is never rounded to zero."""
        if self.is_percent:
            return format(number, f"{sign}.1g" if sign and 0 < abs(number) < 0.005 else f"{sign}.2f")
        if self.std and self.value and 1e-4 <= abs(self.value) < 1e4:
            # As many decimals as the mean has, so that the figures of a cell line up.
            text = format(number, f"{sign}.{3 - math.floor(math.log10(abs(self.value)))}f")
            return text if float(text) or not number else format(number, f"{sign}.1g")
        return format(number, f"{sign},.0f" if 1e4 <= abs(number) < 1e12 else f"{sign}.4g")


@dataclass(frozen=True)
class Verdict:
    """Holds a setting's main result, and how it compares with the baseline's.

    Attributes:
        level: the confidence of the cell's interval.
        other_test_set: the first setting that has this result, if that is from other data.
        best: the (step, value) of an earlier evaluation that was better than the latest.
        baseline_then: what the baseline had at the step of this one's latest evaluation, if it has gone on since.
    """

    run: Setting
    metric: str = ""
    cell: Cell = Cell(None)
    level: float = 0.0
    other_test_set: Setting | None = None
    best: tuple[int, float] | None = None
    baseline_then: float | None = None

    @property
    def baseline(self) -> Setting | None:
        return self.cell.baseline

    @property
    def relation(self) -> str:
        """A phrase such as `beats base by 2.50`, which only a real difference gets, or `+2.50 against base`."""
        cell = self.cell
        if not cell.baseline:
            return ""
        change = cell.text(cell.change or 0, "+")
        if cell.is_real:
            verb = {"better": "beats", "worse": "trails"}.get(cell.outcome, "differs from")
            return f"{verb} {cell.baseline.name} by {change[1:]}"
        so_far = " so far" if self.run.is_open or cell.baseline.is_open else ""
        return f"{change} against {cell.baseline.name}{so_far}"

    @property
    def evidence(self) -> str:
        """A sentence on whether the difference is real."""
        cell = self.cell
        if not cell.baseline:
            return ""
        if cell.interval:
            low, high = (cell.text(each, "+") for each in cell.interval)
            interval = f"{_percent(self.level)} confidence interval is {low} to {high}."
            if goes_by_names(self.run, cell.baseline, self.metric):
                interval += " That assumes equal test images and labels, of which only the names are on record."
            return f"The {interval}" if cell.is_real else f"No clear difference: the {interval}"
        if min(cell.count, len(cell.baseline.runs)) < 2:
            return "With one seed, the report cannot tell whether a difference is real."
        if self.run.is_open or cell.baseline.is_open:
            return "Until the runs are finished, the report cannot tell whether a difference is real."
        return "The seeds do not vary, so the report cannot tell whether a difference is real."

    @property
    def notes(self) -> list[str]:
        if other := self.other_test_set:
            return [f"Its test set is not that of {other.name}, so the two are not compared.", *self.run.notes]
        return self.run.notes

    @property
    def sentence(self) -> str:
        cell = self.cell
        if cell.value is None:
            return f"{self.run.name}: no result"
        own = f"{self.run.name}: {self.metric} {cell.text(cell.value)}"
        own += "" if cell.std is None else f" ± {cell.spread} over {cell.seeds}"
        return f"{own}, {'which ' if cell.is_real else ''}{self.relation}. {self.evidence}" if cell.baseline else own


@dataclass(frozen=True)
class Table:
    """Holds results by name, with a cell for each of `runs`. `left_out` counts the rows that there was no room for."""

    title: str
    runs: list[Setting]
    rows: dict[str, list[Cell]]
    left_out: int = 0


class Comparison:
    """Compares settings. Only their main results are tested, since each further test makes all of them less sharp.

    Args:
        metrics: the results to test, the main one first. By default it is the one that picks the best model.

    Attributes:
        metrics: those or, by default, all results but the classes'.
        level: the confidence of each interval. Together they are wrong in at most 5% of reports (Bonferroni).
    """

    def __init__(self, settings: Sequence[Setting], metrics: Sequence[str] = ()) -> None:
        known = dict.fromkeys(name for setting in settings for name in setting.results)
        if unknown := [name for name in metrics if name not in known]:
            raise UserError(f"--metric: no run has the result {unknown[0]!r}. {suggest(unknown[0], known)}")
        self.settings, self._chosen = list(settings), list(dict.fromkeys(metrics))
        self.metrics = self._chosen or list(dict.fromkeys(name for each in settings for name in _overall(each)))
        main = {setting: self._main_result(setting) for setting in settings}
        self._tested = {
            (setting, name)
            for setting in settings
            for name in self._chosen or [main[setting]]
            if (baseline := self._baseline(setting, name))
            and all(len(each.runs) > 1 and not each.is_open for each in (setting, baseline))
        }
        self.level = 1 - ERROR_RATE / max(1, len(self._tested))
        self.verdicts = [self._verdict(setting, name) for setting, name in main.items()]

    @property
    def method(self) -> str:
        """Returns sentences on what was tested and how, or nothing if nothing was."""
        if not self._tested:
            return ""
        names, level = sorted({name for _, name in self._tested}), _percent(self.level)
        text = f"A difference in {' or '.join(names)} is real if Welch's {level} confidence interval excludes 0."
        if len(self._tested) > 1:
            text += f" That is {_percent(1 - ERROR_RATE)} with Bonferroni's correction for {len(self._tested)} tests."
        return f"{text} Other results are not tested." if set(self.metrics).difference(names) else text

    @property
    def key_metrics(self) -> list[str]:
        """Returns the results for a printed table: the chosen ones, or else the main ones and a few of each kind."""
        if self._chosen:
            return self._chosen
        shown = {verdict.metric for verdict in self.verdicts}
        for names in _by_kind(self.metrics).values():
            shown.update(names if len(names) <= 4 else names[:3])  # of COCO's twelve, AP, AP50 and AP75
        return [name for name in self.metrics if name in shown]

    def cell(self, setting: Setting, name: str) -> Cell:
        value, values = setting.results.get(name), setting.values(name)
        is_percent = bool(_IN_PERCENT.fullmatch(name) or of_a_class(name))
        cell = Cell(value, statistics.stdev(values) if len(values) > 1 else None, len(values), is_percent)
        baseline = self._baseline(setting, name)
        if value is None or baseline is None or (other := baseline.results[name]) is None:
            return cell
        # The same sum in another order differs in its last digits.
        change = 0.0 if abs(value - other) <= 1e-9 * abs(other) else value - other
        direction = _direction(name, (baseline, setting))
        judged = "better" if is_better(value, other, direction or "") else "worse"
        is_tested = (setting, name) in self._tested
        return replace(
            cell,
            baseline=baseline,
            change=change,
            outcome="level" if not change else judged if direction else "other",
            interval=difference_interval(values, baseline.values(name), self.level) if is_tested else None,
        )

    def result_tables(self) -> list[Table]:
        """Returns a table for each test set and kind of result, such as `bbox`."""
        groups = _by_kind(dict.fromkeys(name for setting in self.settings for name in _overall(setting)))
        return [self._table(title, {name: name for name in names}) for title, names in groups.items()]

    def class_tables(self) -> list[Table]:
        """Returns the per-class results. The classes where the last run fell most come first, or else its weakest."""
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        scored = (name for each in self.settings for name, value in each.results.items() if value is not None)
        for name in dict.fromkeys(scored):
            if parts := of_a_class(name):
                groups[parts[0]][parts[1]] = name
        tables = []
        for title, names in groups.items():
            table = self._table(title, names)
            rows = sorted(table.rows.items(), key=lambda row: (row[1][-1].change or 0, row[1][-1].value or 0))
            left_out = max(0, len(rows) - _MOST_CLASSES)
            del rows[_MOST_CLASSES // 2 : _MOST_CLASSES // 2 + left_out]
            tables.append(Table(title, table.runs, dict(rows), left_out))
        return tables

    def _table(self, title: str, names: dict[str, str]) -> Table:
        having = [each for each in self.settings if any(each.results.get(name) is not None for name in names.values())]
        return Table(
            title, having, {label: [self.cell(each, name) for each in having] for label, name in names.items()}
        )

    def _earlier(self, setting: Setting) -> list[Setting]:
        return self.settings[: self.settings.index(setting)]

    def _baseline(self, setting: Setting, name: str) -> Setting | None:
        return next((other for other in self._earlier(setting) if is_comparable(setting, other, name)), None)

    def _main_result(self, setting: Setting) -> str:
        """Returns the baseline's main result, or else one that both have, such as box AP if only one has masks."""
        if self._chosen:
            return next((name for name in self._chosen if setting.results.get(name) is not None), "")
        own = _headline(setting)
        for other in self._earlier(setting):
            for name in (_headline(other), own, *_overall(other)):
                if is_comparable(setting, other, name):
                    return name
        return own

    def _verdict(self, setting: Setting, metric: str) -> Verdict:
        if not metric:
            return Verdict(setting)
        cell, best = self.cell(setting, metric), None
        first = next((other for other in self._earlier(setting) if other.results.get(metric) is not None), None)
        if (curve := setting.scalars.curves.get(f"val/{metric}")) and setting.direction(metric):
            best = curve.lowest if setting.direction(metric) == "min" else curve.highest
            best = best if best[1] != cell.value and best[0] < setting.scalars.evaluated_at else None
        then = _value_at(cell.baseline, metric, setting.scalars.evaluated_at) if cell.baseline else None
        return Verdict(setting, metric, cell, self.level, None if first is cell.baseline else first, best, then)


def _by_kind(results: Iterable[str]) -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in results:
        kinds[name.rpartition("/")[0]].append(name)
    return kinds


def _percent(level: float) -> str:
    return f"{100 * level:.{3 if level < 0.999 else 5}g}%"


def _direction(name: str, settings: Sequence[Setting]) -> str | None:
    """Returns `min` or `max`, preferring a run whose evaluators declare it to an older one that guesses by name."""
    ordered = sorted(settings, key=lambda each: each.directions is None)
    return next(filter(None, (each.direction(name) for each in ordered)), None)


def _overall(setting: Setting) -> list[str]:
    return [name for name, value in setting.results.items() if value is not None and not of_a_class(name)]


def _headline(setting: Setting) -> str:
    """Returns the name of the result that picks the runs' model_best.pth."""
    chosen = setting.settings.get("TEST.BEST_METRIC", "")
    return chosen if setting.results.get(chosen) is not None else next(iter(_overall(setting)), "")


def _value_at(setting: Setting, metric: str, step: int) -> float | None:
    """Returns the seeds' mean at an earlier evaluation, if each of them has a point of just that step."""
    values = []
    for run in setting.runs:
        if (curve := run.scalars.curves.get(f"val/{metric}")) and step < run.scalars.evaluated_at:
            values += curve.means[(curve.steps == step) & (curve.lows == curve.highs)][:1].tolist()
    return statistics.fmean(values) if len(values) == len(setting.runs) else None
