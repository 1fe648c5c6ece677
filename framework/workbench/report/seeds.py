"""Groups the runs that differ only in their seed, and averages their results, curves and times."""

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

    def values(self, result: str) -> list[float]:
        """Returns each seed's value of a result, or none if any seed lacks it."""
        return values_of_all([run.results for run in self.runs], result)

    @property
    def config(self) -> dict[str, Any]:
        """Returns the config by key, with all of its seeds as SEED."""
        seeds = [run.settings["SEED"] for run in self.runs if run.settings]
        return self.settings | ({"SEED": seeds} if len(seeds) > 1 else {})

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
    return bool(run.in_sweep) or all(run.settings["SEED"] != each.settings["SEED"] for each in group)


def _name(group: list[Run]) -> str:
    """Returns what the runs' names share, but for the seed: `base` for base_s0 and base_s1, or base/0 and base/1."""
    first = group[0]
    if first.in_sweep:
        return first.in_sweep.label
    if len(group) == 1:
        return first.name
    seedless = set(map(_path_without_seed, group))
    return Path(seedless.pop()).name if len(seedless) == 1 else first.name


def _path_without_seed(run: Run) -> str:
    """Returns the run's folder without the last place that has its seed, and without any word for that."""
    path = run.folder.as_posix()
    parts = re.fullmatch(rf"(.*\D){re.escape(str(run.settings['SEED']))}(\D.*|)", path, re.DOTALL)
    return re.sub(r"(?i)([/_.-](seed|run|s)|seed)?[/_=-]?\Z", "", parts[1]) + parts[2] if parts else path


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
    values = {result: setting.values(result) for run in runs for result in run.results}
    setting.results = {result: statistics.fmean(each) if each else None for result, each in values.items()}
    setting.is_finished = all(run.is_finished for run in runs)
    setting.scalars = _mean_scalars([run.scalars for run in runs])
    timings = [run.timing for run in runs if run.timing]
    setting.timing = _mean_timing(timings) if timings else None
    return setting


def _mean_timing(timings: list[Timing]) -> Timing:
    first = timings[0]
    seconds = {phase: statistics.fmean(each.seconds.get(phase, 0) for each in timings) for phase in first.seconds}
    return Timing(seconds, first.starts, first.steps_timed, first.max_iters, first.finished)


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
