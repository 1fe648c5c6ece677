"""Compares each setting's results with the baseline's, and judges which differences are more than chance would make.

A result's baseline is the first setting that has it, on the same test set. So among classifiers and detectors, or
among datasets, each has its own. Cross-validated settings are compared on the folds that both have.
"""

import math
import operator
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from framework.errors import UserError, suggest
from framework.metric_directions import is_better
from framework.workbench.report.comparability import goes_by_names, is_comparable
from framework.workbench.report.runs import Run
from framework.workbench.report.scalars import of_a_class
from framework.workbench.report.seeds import Setting
from framework.workbench.report.significance import ERROR_RATE, difference_interval, fold_interval

_MOST_CLASSES = 200
_IN_PERCENT = re.compile(r"(.*/)?(top[15]|mean_class_top1|m?A[PR]\w*|(macro_)?F1|mIoU|pixel_accuracy)")


@dataclass(frozen=True)
class Cell:
    """Holds a setting's value of one result, and its `change` from the baseline's.

    Attributes:
        value, std: the mean and the sample's standard deviation, over its seeds or its folds.
        outcome: the change's direction: `better`, `worse`, `level`, `other` for a result that has none, or empty
            with nothing to compare.
        interval: the change's confidence interval, if it was tested.
    """

    value: float | None
    std: float | None = None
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
        change, shared = cell.text(cell.change or 0, "+"), len(_pairs(self.run, cell.baseline))
        is_partial = self.run.folds and shared < max(self.run.count, cell.baseline.count)
        where = f" on {shared} shared fold{'' if shared == 1 else 's'}" if is_partial else ""
        if cell.is_real:
            verb = {"better": "beats", "worse": "trails"}.get(cell.outcome, "differs from")
            return f"{verb} {cell.baseline.name} by {change[1:]}{where}"
        so_far = " so far" if self.run.is_open or cell.baseline.is_open else ""
        return f"{change} against {cell.baseline.name}{where}{so_far}"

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
        if not _has_repeats(self.run, cell.baseline):
            return f"With one {self.run.unit}, the report cannot tell whether a difference is real."
        if self.run.is_open or cell.baseline.is_open:
            return "Until the runs are finished, the report cannot tell whether a difference is real."
        steady = "The change is the same on every fold" if self.run.folds else "The seeds do not vary"
        return f"{steady}, so the report cannot tell whether a difference is real."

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
        own += "" if cell.std is None else f" ± {cell.spread} over {self.run.extent}"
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
            and _has_repeats(setting, baseline)
            and not (setting.is_open or baseline.is_open)
        }
        self.level = 1 - ERROR_RATE / max(1, len(self._tested))
        self.verdicts = [self._verdict(setting, name) for setting, name in main.items()]

    @property
    def method(self) -> str:
        """Returns sentences on what was tested and how, or nothing if nothing was."""
        if not self._tested:
            return ""
        names, level = sorted({name for _, name in self._tested}), _percent(self.level)
        tests = {
            "seed": f"Welch's {level} confidence interval",
            "fold": f"the {level} confidence interval of Nadeau and Bengio's corrected t-test, paired by fold,",
        }
        used = [test for unit, test in tests.items() if any(setting.unit == unit for setting, _ in self._tested)]
        text = f"A difference in {' or '.join(names)} is real if {' or '.join(used)} excludes 0."
        if len(self._tested) > 1:
            text += f" That is {_percent(1 - ERROR_RATE)} with Bonferroni's correction for {len(self._tested)} tests."
        return f"{text} Other results are not tested." if set(self.metrics).difference(names) else text

    @property
    def units(self) -> str:
        """Returns what the settings' spreads are taken over: `seeds`, `folds`, or `seeds or folds`."""
        return " or ".join(sorted({f"{setting.unit}s" for setting in self.settings}, reverse=True))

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
        value, values = setting.results.get(name), setting.values(name).values()
        is_percent = bool(_IN_PERCENT.fullmatch(name) or of_a_class(name))
        cell = Cell(value, statistics.stdev(values) if len(values) > 1 else None, is_percent)
        baseline = self._baseline(setting, name)
        if value is None or baseline is None:
            return cell
        own, others = _compared_values(setting, baseline, name)
        value, other = map(statistics.fmean, (own, others))
        # The same sum in another order differs in its last digits.
        change = 0.0 if abs(value - other) <= 1e-9 * abs(other) else value - other
        direction = _direction(name, (baseline, setting))
        judged = "better" if is_better(value, other, direction or "") else "worse"
        interval = None
        if (setting, name) in self._tested and setting.folds:
            interval = fold_interval(list(map(operator.sub, own, others)), setting.folds, self.level)
        elif (setting, name) in self._tested:
            interval = difference_interval(own, others, self.level)
        return replace(
            cell,
            baseline=baseline,
            change=change,
            outcome="level" if not change else judged if direction else "other",
            interval=interval,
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
        return next((other for other in self._earlier(setting) if _is_comparable(setting, other, name)), None)

    def _main_result(self, setting: Setting) -> str:
        """Returns the baseline's main result, or else one that both have, such as box AP if only one has masks."""
        if self._chosen:
            return next((name for name in self._chosen if setting.results.get(name) is not None), "")
        own = _headline(setting)
        for other in self._earlier(setting):
            for name in (_headline(other), own, *_overall(other)):
                if _is_comparable(setting, other, name):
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


def _pairs(setting: Setting, other: Setting) -> list[tuple[Run, Run]]:
    """Returns a run of each setting on every fold that both have. Without folds, there is one pair."""
    others = other.by_fold if setting.folds == other.folds else {}
    return [(run, others[fold]) for fold, run in setting.by_fold.items() if fold in others]


def _is_comparable(setting: Setting, other: Setting, name: str) -> bool:
    """Tells whether both have the result, and the same test set on each fold that they share."""
    if setting.results.get(name) is None or other.results.get(name) is None:
        return False
    return bool(pairs := _pairs(setting, other)) and all(is_comparable(*pair, name) for pair in pairs)


def _has_repeats(setting: Setting, baseline: Setting) -> bool:
    """Tells whether there are the two seeds of each, or the two shared folds, that a test needs."""
    return (len(_pairs(setting, baseline)) if setting.folds else min(setting.count, baseline.count)) > 1


def _compared_values(setting: Setting, baseline: Setting, name: str) -> tuple[list[float], list[float]]:
    """Returns each one's values of a result: those of all its seeds, or of the folds that both have, in one order."""
    own, others = setting.values(name), baseline.values(name)
    if not setting.folds:
        return list(own.values()), list(others.values())
    shared = sorted(own.keys() & others.keys())
    return [own[fold] for fold in shared], [others[fold] for fold in shared]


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
