"""A sweep's settings and runs: checking them, running those that are left, and writing the summary and the report."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from framework.checkpoint.folder import has_saved
from framework.checkpoint.plugin_source import changed_files
from framework.config.node import Config
from framework.errors import UserError, some_of
from framework.evaluation.summary import Results
from framework.io.edits import is_replaceable
from framework.runtime.log import logger
from framework.workbench.report.comparison import Comparison
from framework.workbench.report.differences import has_same_config, hidden_difference, other_length
from framework.workbench.report.outputs import adopt_tables, avoid_edited, check_output, log_verdicts, write_outputs
from framework.workbench.report.runs import Run, SweepSetting, is_run, read_results, read_run, read_runs
from framework.workbench.report.seeds import group_seeds
from framework.workbench.sweep.checks import Checked, Checker
from framework.workbench.sweep.gpus import visible_gpus
from framework.workbench.sweep.grid import Choice, label_of, public_value
from framework.workbench.sweep.pool import CONSOLE, Pool
from framework.workbench.sweep.record import Stored, read_record
from framework.workbench.sweep.summary import SUMMARY, Entry, summarise, write_summary

_TABLES = ("table.csv", "table.md", "table.tex")
_REPORTS = ("report.html", *_TABLES)

Repeat = tuple[int, int | None]  # a seed, and a fold if there are any


@dataclass(frozen=True)
class Plan:
    """Holds what all of a sweep's runs share.

    Attributes:
        base, overrides: the config file's keys, and the KEY VALUE pairs that change them.
        name: the label of a setting that varies nothing.
        at_once, num_procs: --jobs and --num-procs.
        folds: DATASETS.FOLDS, which is 0 without cross-validation.
    """

    folder: Path
    base: Config
    overrides: list[str]
    name: str
    seeds: list[int]
    at_once: int | None = None
    num_procs: int = 1
    folds: int = 0

    @property
    def repeats(self) -> list[Repeat]:
        """Returns the seed and the fold of each of a setting's runs. A seed's folds come before the next seed."""
        return list(itertools.product(self.seeds, range(self.folds) or [None]))

    def config(self, choice: Choice) -> Config:
        cfg = self.base.clone()
        cfg.merge_from_list([*self.overrides, *(word for pair in choice.items() for word in pair)])
        return cfg


@dataclass(eq=False)
class Setting:
    """Holds one choice of values, and its runs. Each has to agree with `first`: by fold, the first to finish."""

    label: str
    choice: Choice
    checked: Checked
    stored: Stored
    runs: list["SeedRun"] = field(default_factory=list)
    first: dict[int | None, Run] = field(default_factory=dict)


class SeedRun:
    """One seed of a setting, on one fold if the sweep has any.

    Attributes:
        name: its folder, from the sweep's.
        state: `finished`, `failed`, `stopped` by a search, `unfinished`, or `different`: its folder holds a run that
            is not of the setting, which the sweep neither counts nor trains.
    """

    def __init__(self, sweep: "Sweep", setting: Setting, seed: int, fold: int | None) -> None:
        self._sweep, self._setting, self._seed, self.fold = sweep, setting, seed, fold
        self._key = seed if fold is None else (seed, fold)
        self.name = f"{setting.stored.folder}/seed_{seed}" + ("" if fold is None else f"_fold_{fold}")
        self.folder = sweep.plan.folder / self.name
        self.state = "unfinished"
        self.results: Results = {}
        if self._key in setting.stored.finished and is_run(self.folder):  # to redo a run, one deletes its folder
            self._read_results()
        elif has_saved(self.folder):
            self._leave_out(other_length(self._read(), setting.checked.resolved))

    @property
    def is_left(self) -> bool:
        """Tells whether the sweep has yet to train it."""
        return self.state not in ("finished", "different")

    def config(self) -> Config:
        """Returns its config, in which every place that a run writes to is its own."""
        cfg = self._sweep.plan.config(self._setting.choice)
        cfg.SEED, cfg.OUTPUT_DIR, places = self._seed, self.folder, cfg.CHECKPOINT
        cfg.DATASETS.FOLD = self.fold or 0
        for key in ("DIR", "REMOTE"):
            places[key] = places[key] and f"{places[key].rstrip('/')}/{self.name}"
        file = PurePath(places.MODEL_FILE)
        places.MODEL_FILE = places.MODEL_FILE and file.parent / self.name / file.name
        cfg.freeze()
        return cfg

    def should_stop(self) -> bool:
        return False

    def end(self, failure: str) -> None:
        finished = self._setting.stored.finished
        if failure:
            self.state = "failed"
            logger.warning(f"{self.name}: failed. {failure}\n  Its output is in {self.folder / CONSOLE}")
        else:
            self._read_results()
            metric = self.main_result
            value = self.results.get(metric)
            logger.info(f"{self.name}: finished" + ("" if value is None else f" with {metric} {value:.4g}"))
        finished[:] = sorted({*finished} - {self._key} if failure else {*finished, self._key})
        self._sweep.save()

    @property
    def main_result(self) -> str:
        """Returns the name of the result that picks its model_best.pth."""
        return self._setting.checked.resolved.TEST.BEST_METRIC or next(iter(self._results_so_far()), "")

    def _read_results(self) -> None:
        run, setting = self._read(), self._setting
        self.state, self.results = "finished", run.results
        reason = other_length(run, setting.checked.resolved)
        if (first := setting.first.get(self.fold) or next(iter(setting.first.values()), None)) and not reason:
            difference = hidden_difference(run, first) if has_same_config(run, first) else "their configs differ"
            reason = difference and f"it is not a seed of the same setting as {first.name}: {difference}"
        if not reason:
            setting.first.setdefault(self.fold, run)
        self._leave_out(reason)

    def _read(self) -> Run:
        return read_run(self.name, self.folder, SweepSetting(self.folder.parent, self._setting.label))

    def _leave_out(self, reason: str) -> None:
        if reason:
            self.state = "different"
            logger.warning(f"{self.name} is left out of the mean, since {reason}. To train it again, move it away.")

    def _results_so_far(self) -> Results:
        return read_results(self.folder) if (self.folder / "results.json").exists() else {}


class Sweep:
    """Holds a sweep's settings, in the order of its summary. It writes nothing before `start`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.record = plan, read_record(plan.folder)
        self.settings: list[Setting] = []
        self._checker, self._plugins, self._needs_gpus = Checker(), dict[str, str](), False
        for name in _REPORTS:
            check_output(plan.folder / name)

    def check(self, choice: Choice) -> Checked:
        """Checks a setting's config and data. A mistake's message names the setting."""
        try:
            checked = self._checker.check(self.plan.config(choice))
        except UserError as error:
            raise UserError(f"With {label_of(choice)}: {error}" if choice else str(error)) from None
        if self.plan.folds != checked.resolved.DATASETS.FOLDS:
            raise UserError("Give the number of folds as --folds K, and not inside a value of DATASETS.")
        self._plugins |= checked.plugins
        self._needs_gpus |= checked.takes_any_gpu
        return checked

    def add(self, choice: Choice, repeats: Sequence[Repeat]) -> Setting:
        """Checks a setting, and finds its folder. One that is in the sweep already is returned as it is."""
        checked = self.check(choice)  # first, since it finds out which values are secrets
        label = label_of(choice) or self.plan.name
        values = {key: public_value(key, text) for key, text in choice.items()}
        stored = self.record.claim(self.plan.folder, label, values, checked)
        if same := [each for each in self.settings if each.stored is stored]:
            return same[0]
        self.settings.append(setting := Setting(label, choice, checked, stored))
        setting.runs += [SeedRun(self, setting, *each) for each in repeats]
        return setting

    @property
    def runs(self) -> list[SeedRun]:
        return [run for setting in self.settings for run in setting.runs]

    def start(self, has_work: bool) -> Pool:
        """Writes the record and the summary, and returns the pool. It refuses to pass off other code's results."""
        pool = Pool(visible_gpus() if self._needs_gpus else [], self.plan.at_once, self.plan.num_procs)
        changed = changed_files(
            {name: each for name, each in self.record.plugins.items() if name in self._plugins}, self._plugins
        )
        if changed and any(run.state == "finished" for run in self.runs):
            problem = f"These plugins have changed since the finished runs in {self.plan.folder}: {some_of(changed)}."
            if not has_work:
                raise UserError(f"{problem} To train with them as they are now, give another --output.")
            logger.warning(f"{problem} Those runs are kept, but are not averaged with those that use the new code.")
        self.record.plugins |= self._plugins
        if tables := [file for name in _TABLES if not is_replaceable(file := self.plan.folder / name)]:
            with suppress(UserError):  # as when its runs are gone
                adopt_tables(tables, self._compare())
        self.save()
        return pool

    def save(self) -> None:
        self.record.save(self.plan.folder)
        write_summary(self.plan.folder, list(map(_summarise, self.settings)))

    def finish(self, with_verdicts: bool = True) -> int:
        """Writes the report and its tables, logs the outcome, and returns the exit status."""
        self.save()
        folder, runs = self.plan.folder, self.runs
        if any(is_run(run.folder) for run in runs):
            comparison, files = self._compare(), [avoid_edited(folder / name) for name in _REPORTS]
            write_outputs(files, comparison)
            if with_verdicts:
                log_verdicts(comparison)
            logger.info(f"{folder} has {', '.join(file.name for file in files)} and {SUMMARY}.")
        if failed := [run.name for run in runs if run.state == "failed"]:
            logger.warning(
                f"{len(failed)} of {len(runs)} runs failed: {some_of(failed)}. The same command retries them."
            )
        return 1 if failed else 0

    def _compare(self) -> Comparison:
        return Comparison(group_seeds(read_runs([str(self.plan.folder)])))


def run_grid(plan: Plan, choices: Iterable[Choice]) -> int:
    """Runs what is left of a grid, and returns the exit status."""
    sweep = Sweep(plan)
    for choice in choices:
        if (setting := sweep.add(choice, plan.repeats)).choice is not choice:
            logger.warning(f"{label_of(choice)} is the same as {setting.label}, and is left out.")
    left = [run for run in _by_seed(sweep.settings) if run.is_left]
    pool = sweep.start(bool(left))
    counts = f"Settings: {len(sweep.settings)}. Seeds: {len(plan.seeds)}." + (
        f" Folds: {plan.folds}." if plan.folds else ""
    )
    logger.info(f"{counts} Runs left: {len(left)} of {len(sweep.runs)}.")
    pool.run(iter(left), len(left))
    return sweep.finish()


def _by_seed(settings: Sequence[Setting]) -> Iterator[SeedRun]:
    """Yields every setting's first run first, so that a setting that fails, or a first comparison, comes early."""
    for runs in zip(*(setting.runs for setting in settings), strict=True):
        yield from runs


def _summarise(setting: Setting) -> Entry:
    return summarise(
        setting.label,
        {key: public_value(key, text) for key, text in setting.choice.items()},
        {run.name: (run.fold, run.results) for run in setting.runs if run.state == "finished"},
        {run.name: run.state for run in setting.runs if run.state != "finished"},
    )
