"""Groups the runs that differ only in their seed and their fold, and averages their results, curves and times."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from framework.errors import some_of
from framework.workbench.report.differences import has_same_config, hidden_difference
from framework.workbench.report.runs import Run, Timing
from framework.workbench.report.scalars import Curve, Scalars
from framework.workbench.sweep.summary import values_of_all

# The baseline is grey. The others start with Okabe and Ito's, which the colour-blind can tell apart.
_GREY, _COLOURS = "#6b7280", ("#0072b2", "#e69f00", "#cc79a7", "#009e73", "#d55e00", "#56b4e9", "#6a3d9a", "#8c6d31")


@dataclass(eq=False)
class Setting(Run):
    """Holds the runs of one setting as one run, whose results, curves and times are their means.

    Attributes:
        runs: those that count: the finished ones or, while there are none, all that have results. The config, the
            worst images and the confusions are the first one's.
    """

    colour: str = _GREY
    runs: list[Run] = field(default_factory=list)

    def values(self, result: str) -> dict[int, float]:
        """Returns each seed's value of a result or, with folds, each fold's mean. There are none if a run lacks it."""
        return values_of_all(((run.fold, run.results) for run in self.runs), result)

    @property
    def by_fold(self) -> dict[int | None, Run]:
        """The first run on each fold. Without folds, that is the first of all, under None."""
        return {run.fold: run for run in reversed(self.runs)}

    @property
    def count(self) -> int:
        """The number of its seeds or, with folds, of those that it has results on."""
        return len(self.by_fold if self.folds else self.runs)

    @property
    def unit(self) -> str:
        """What its spread is taken over."""
        return "fold" if self.folds else "seed"

    @property
    def extent(self) -> str:
        """A phrase such as `3 seeds`, `5 folds`, `4 of 5 folds` or `5 folds (10 runs)`."""
        if not self.folds:
            return f"{self.count} seed{'' if self.count == 1 else 's'}"
        folds = f"{self.folds} folds" if self.count == self.folds else f"{self.count} of {self.folds} folds"
        return folds if self.count == len(self.runs) else f"{folds} ({len(self.runs)} runs)"

    @property
    def config(self) -> dict[str, Any]:
        """Returns the config by key, with all of its seeds as SEED, and all of its folds as DATASETS.FOLD."""
        config = dict(self.settings)
        for key in ("SEED", "DATASETS.FOLD"):
            values = [run.settings[key] for run in self.runs if run.settings]
            if len(values := [each for place, each in enumerate(values) if each not in values[:place]]) > 1:
                config[key] = values
        return config

    @property
    def is_open(self) -> bool:
        """Tells whether its results may yet change."""
        return self.is_trained and not self.is_finished


def group_seeds(runs: Sequence[Run]) -> list[Setting]:
    """Returns the settings in the order of their first runs."""
    groups = group_runs(runs)
    names = list(map(_name, groups))
    for rename in (_name_with_seeds, _full_name):
        names = [
            rename(group, groups) if names.count(name) > 1 else name for name, group in zip(names, groups, strict=True)
        ]
    colours = [_GREY] * (len(groups) > 1) + [*_COLOURS] * len(groups)
    settings = list(map(_average, groups, names, colours))
    for place, (setting, group) in enumerate(zip(settings, groups, strict=True)):
        alike = (pair for pair in zip(names, groups[:place], strict=False) if _looks_like_a_seed(group[0], pair[1]))
        if pair := next(alike, None):
            reason = next(filter(None, (hidden_difference(group[0], each) for each in pair[1])))
            setting.notes = [*setting.notes, f"It is not counted as a seed of {pair[0]}, since {reason}."]
    return settings


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    """Returns the runs of each setting."""
    groups: list[list[Run]] = []
    for run in runs:
        alike = (group for group in groups if _looks_like_a_seed(run, group))
        if group := next((group for group in alike if not any(hidden_difference(run, each) for each in group)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _looks_like_a_seed(run: Run, group: list[Run]) -> bool:
    if run.in_sweep != group[0].in_sweep or not all(has_same_config(run, each) for each in group):
        return False
    # A seed that is run twice says nothing about the spread between seeds.
    return bool(run.in_sweep) or all(
        (run.settings["SEED"], run.fold) != (each.settings["SEED"], each.fold) for each in group
    )


def _name(group: list[Run]) -> str:
    """Returns what the runs' names share, but for seed and fold: `base` for base_s0 and base_s1, or for base/0."""
    first = group[0]
    if first.in_sweep:
        return first.in_sweep.label
    if len(group) == 1:
        return first.name
    paths = [run.folder.as_posix() for run in group]
    for key, words in (("DATASETS.FOLD", "fold|f"), ("SEED", "seed|run|s")):
        if len(set(numbers := [str(run.settings[key]) for run in group])) > 1:
            paths = [_without_number(path, number, words) for path, number in zip(paths, numbers, strict=True)]
    if first.folds:  # whose runs may all have one seed
        paths = [re.sub(r"(?i)[/_.-]seed[_=-]?\d+\Z", "", path) for path in paths]
    return Path(paths[0]).name if len(set(paths)) == 1 else first.name


def _without_number(path: str, number: str, words: str) -> str:
    """Returns a path without the last place that has the number, and without any of `words` before that."""
    parts = re.fullmatch(rf"(.*\D){re.escape(number)}(\D.*|)", path, re.DOTALL)
    return re.sub(rf"(?i)([/_.-]({words})|seed|fold)?[/_=-]?\Z", "", parts[1]) + parts[2] if parts else path


def _name_with_seeds(group: list[Run], groups: list[list[Run]]) -> str:
    """Returns a name that has its runs' folders, if a sweep's setting has fallen into several groups."""
    setting = group[0].in_sweep
    if setting and sum(each[0].in_sweep == setting for each in groups) > 1:
        return f"{setting.label} ({some_of(run.folder.name for run in group)})"
    return _name(group)


def _full_name(group: list[Run], groups: list[list[Run]]) -> str:
    """Returns a name for a setting whose short one is also another's."""
    first = group[0]
    return f"{first.in_sweep.folder.parent.name}/{_name_with_seeds(group, groups)}" if first.in_sweep else first.name


def _average(group: list[Run], name: str, colour: str) -> Setting:
    scored = [run for run in group if run.results]
    runs = [run for run in scored if run.is_finished] or scored or group
    setting = Setting(**vars(replace(runs[0], name=name)), colour=colour, runs=runs)
    if len(group) == 1:
        return setting
    setting.notes = [f"{run.name}: {note}" for run in group for note in run.notes]
    if left_out := [run.name for run in group if run not in runs]:
        setting.notes.append(f"Left out, since not finished or not scored: {some_of(left_out)}.")
    values = {result: setting.values(result).values() for run in runs for result in run.results}
    setting.results = {result: statistics.fmean(each) if each else None for result, each in values.items()}
    setting.is_finished = all(run.is_finished for run in runs)
    setting.scalars = _mean_scalars(_align_folds(runs) if setting.folds else [run.scalars for run in runs])
    timings = [run.timing for run in runs if run.timing]
    setting.timing = _mean_timing(timings) if timings else None
    return setting


def _mean_timing(timings: list[Timing]) -> Timing:
    first = timings[0]
    seconds = {phase: statistics.fmean(each.seconds.get(phase, 0) for each in timings) for phase in first.seconds}
    return Timing(seconds, first.starts, first.steps_timed, first.max_iters, first.finished)


def _align_folds(runs: list[Run]) -> list[Scalars]:
    """Stretches each fold's curves to the longest run's length. Folds differ in size, and so do their epochs."""
    longest, aligned = max(run.length or 0 for run in runs), []
    for run in runs:
        curves = {
            name: replace(curve, steps=curve.steps * longest / run.length) if run.length else curve
            for name, curve in run.scalars.curves.items()
        }
        aligned.append(replace(run.scalars, curves=curves))
    return aligned


def _mean_scalars(all_scalars: list[Scalars]) -> Scalars:
    if len(all_scalars) == 1:
        return all_scalars[0]
    names = dict.fromkeys(name for each in all_scalars for name in each.curves)
    return Scalars(
        {name: _mean_curve([each.curves[name] for each in all_scalars if name in each.curves]) for name in names},
        step=max(each.step for each in all_scalars),
        evaluated_at=max(each.evaluated_at for each in all_scalars),
        losses=set().union(*(each.losses for each in all_scalars)),
    )


def _mean_curve(curves: list[Curve]) -> Curve:
    """Returns the mean of the seeds that have got to each step, in a band of one standard deviation."""
    steps = max(curves, key=lambda curve: curve.steps[-1]).steps
    values = np.ma.masked_invalid([np.interp(steps, each.steps, each.means, np.nan, np.nan) for each in curves])
    means, spread = values.mean(axis=0).filled(), values.std(axis=0, ddof=1).filled(0)
    lowest, highest = ((round(steps[place]), float(means[place])) for place in (means.argmin(), means.argmax()))
    return Curve(steps, means, means - spread, means + spread, lowest, highest)
