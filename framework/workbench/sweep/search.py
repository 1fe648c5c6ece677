"""Runs a search: one run of each trial, stopping the poor ones early, and then the best's further seeds and folds."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from framework.config.node import Config
from framework.config.values import plain
from framework.config.yaml_text import Text
from framework.credentials.masking import is_masked
from framework.errors import UserError
from framework.metric_directions import read_directions
from framework.runtime.log import logger
from framework.workbench.report.runs import read_length
from framework.workbench.report.scalars import read_scalars
from framework.workbench.sweep.grid import Choice, digest_of, label_of, public_text
from framework.workbench.sweep.record import Trial, value_at
from framework.workbench.sweep.search_file import Range, SearchFile
from framework.workbench.sweep.study import Study, Values
from framework.workbench.sweep.sweep import Plan, SeedRun, Setting, Sweep

_MOST_SHOWN = 5  # of the best trials


def run_search(plan: Plan, file: SearchFile) -> int:
    """Runs what is left of a search, and returns the exit status."""
    return _Search(Sweep(plan), file).run()


class _Search:
    def __init__(self, sweep: Sweep, file: SearchFile) -> None:
        self.sweep, self.file, self.trials = sweep, file, sweep.record.trials
        self.study = Study(self._check_space(), file.random_trials, sweep.plan.seeds[0])
        self._jobs: list[_TrialJob] = []

    def run(self) -> int:
        sweep = self.sweep
        for trial in self.trials:
            self._mask_as_today(trial.values)
            if not self.study.contains(trial.values):
                raise UserError(
                    f"{sweep.plan.folder} holds a search with a trial that this SPACE lacks: "
                    f"{label_of({key: str(value) for key, value in trial.values.items()})}. A search may get wider "
                    "ranges, more choices or more TRIALS. For another search, give another --output."
                )
            self._add(trial)
        self._judge_again([job for job in self._jobs if len(job.trial.images) < len(job.trial.scores)])
        left = [job for job in self._jobs if job.trial.state in ("running", "failed")]
        count = len(left) + max(0, self.file.trials - len(self.trials))
        pool = sweep.start(count > 0)
        logger.info(f"Trials left: {count} of {max(self.file.trials, len(self.trials))}.")
        if sweep.plan.folds:
            logger.info(f"Each trial is scored on fold 0, and the best is then trained on all {sweep.plan.folds}.")
        pool.run((job for job in self._next_jobs(left) if job.begin()), count)

        ranked = sorted(
            self._jobs, key=lambda job: -job.trial.scores[-1] if job.trial.state == "finished" else math.inf
        )
        sweep.settings[:] = dict.fromkeys(job.setting for job in ranked)
        if not (ranked and ranked[0].trial.state == "finished"):
            sweep.finish(with_verdicts=False)
            logger.warning("No trial has finished with a result.")
            return 1
        best = ranked[0].setting
        best.runs += [SeedRun(sweep, best, *each) for each in sweep.plan.repeats[1:]]
        further = [run for run in best.runs if run.is_left]
        pool.run(iter(further), len(further))
        status = sweep.finish(with_verdicts=False)  # of single seeds, which say nothing
        for job in [job for job in ranked if job.trial.state == "finished"][:_MOST_SHOWN]:
            value = job.as_score(job.trial.scores[-1])  # which also turns a score back
            logger.info(f"  {job.setting.runs[0].main_result} {value:.4g} with {job.setting.label}")
        if self.file.stops_early and len(ranked[0].trial.scores) == 1:
            logger.info("A trial is evaluated only at its end, so none could be stopped early. Set TEST.EVAL_PERIOD.")
        logger.info(f"The best trial has {best.label}. Its config is {best.runs[0].folder / 'config.yaml'}")
        return status

    def _check_space(self) -> dict[str, Range | list[str]]:
        """Checks every choice and each range's ends. Returns the space without secrets, and in its keys' types."""
        space = self.file.space
        ends = {
            key: [repr(each.low), repr(each.high)] if isinstance(each, Range) else each for key, each in space.items()
        }
        first = {key: texts[0] for key, texts in ends.items()}
        checked: dict[str, Range | list[str]] = {}
        for key, each in space.items():
            configs = [self.sweep.check(first | {key: text}).recorded for text in ends[key]]
            if not all(config["DATASETS"]["TEST"] for config in configs):
                raise UserError("--search has no result to go by, since DATASETS.TEST is empty.")
            if not isinstance(each, Range):
                checked[key] = [public_text(key, text) for text in each]
            elif all(type(value_at(config, key)) is int for config in configs):
                checked[key] = replace(each, low=int(each.low), high=int(each.high))
            else:
                checked[key] = replace(each, low=float(each.low), high=float(each.high))
        return checked

    def _mask_as_today(self, values: Values) -> None:
        """Rewrites, in place, the stored choices that an earlier version masked differently."""
        for key, stored in values.items():
            choices = self.file.space.get(key)
            for text in choices if isinstance(choices, list) and isinstance(stored, str) else ():
                public, before = public_text(key, text), stored if is_masked(stored) else plain(Text(stored))
                if is_masked([stored, public]) and digest_of(before) == digest_of(plain(Text(text))):
                    values[key] = public

    def _judge_again(self, jobs: list["_TrialJob"]) -> None:
        """Continues each trial that an earlier release, which compared equal steps, should not have stopped."""
        for job in jobs:
            job.count_images()
        for job in jobs:
            trial, run = job.trial, job.setting.runs[0]
            if run.state == "stopped" and trial.images and not self.study.is_poor(trial, self.trials):
                trial.state, run.state = "running", "unfinished"
                logger.info(f"{job.name} was stopped by a comparison at equal steps. At equal images, it goes on.")

    def _next_jobs(self, left: list["_TrialJob"]) -> Iterator["_TrialJob"]:
        yield from left
        while len(self.trials) < self.file.trials:
            if (values := self.study.suggest(self.trials)) is None:
                logger.info(f"The {len(self.trials)} trials so far have covered SPACE.")
                return
            self.trials.append(Trial(values))
            if job := self._add(self.trials[-1]):
                yield job

    def _add(self, trial: Trial) -> "_TrialJob | None":
        """Adds a trial's setting to the sweep. A new one whose values do not go together just counts as failed."""
        choice = self._choice(trial.values)
        try:
            self.sweep.check(choice)
        except UserError as error:
            if trial.state in ("finished", "stopped"):
                raise
            trial.state = "failed"
            logger.warning(f"A trial is skipped. {error}")
            return None
        self._jobs.append(_TrialJob(self, trial, self.sweep.add(choice, self.sweep.plan.repeats[:1])))
        return self._jobs[-1]

    def _choice(self, values: Values) -> Choice:
        return {
            key: repr(values[key])
            if isinstance(each, Range)
            else next(text for text in each if public_text(key, text) == values[key])
            for key, each in self.file.space.items()
        }


class _TrialJob:
    """Follows a trial's evaluations in its metrics.jsonl.

    Each is judged in turn, however late it is read. So a trial that has run on meanwhile, or even to its end, counts
    as stopped at the same evaluation, and the search does not depend on the machine's speed.
    """

    def __init__(self, search: _Search, trial: Trial, setting: Setting) -> None:
        self._search, self.trial, self.setting, self._run = search, trial, setting, setting.runs[0]
        self.name, self._size = self._run.name, 0
        if trial.state == "stopped" and self._run.state != "different":
            self._run.state = "stopped"
        elif trial.state == "finished" and self._run.is_left:
            trial.state = "running"  # its folder was deleted

    def begin(self) -> bool:
        """Tells whether it has to run. It need not if a grid, or this search before a kill, has finished it."""
        if self._run.state == "different":
            self.trial.state = "failed"
            return False
        self.trial.state, self.trial.scores, self.trial.images = "running", [], []
        if self._run.state == "finished":
            self.end("")
            return False
        self._search.sweep.save()
        return True

    def config(self) -> Config:
        return self._run.config()

    def should_stop(self) -> bool:
        file, trial, search = self._run.folder / "metrics.jsonl", self.trial, self._search
        size = file.stat().st_size if file.exists() else 0
        if trial.state == "running" and size != self._size:
            self._size = size
            for step, score in self._read_scores()[len(trial.scores) :]:
                self._add_score(step, score)
                if search.file.stops_early and search.study.is_poor(trial, search.trials):
                    trial.state = "stopped"
                    break
        return trial.state == "stopped"

    def end(self, failure: str) -> None:
        trial, run = self.trial, self._run
        if self.should_stop():
            run.state = "stopped"
            logger.info(f"{self.name}: stopped early, at evaluation {len(trial.scores)}")
        else:
            run.end(failure)
            if run.state == "finished":
                self._add_score(self._length(), self.as_score(run.results.get(run.main_result)))
                if math.isnan(trial.scores[-1]):
                    run.end(f"It has no value of {run.main_result or 'any result'} to go by.")
            trial.state = "finished" if run.state == "finished" else "failed"
        self._search.sweep.save()

    def count_images(self) -> None:
        """Fills in the images that the trial had seen at each of its scores."""
        scores, self.trial.scores = self.trial.scores, []
        with suppress(OSError):  # its folder was deleted
            steps = [*(step for step, _ in self._read_scores()), self._length()]
            for step, score in zip(steps, scores, strict=False):
                self._add_score(step, score)
        self.trial.scores = scores

    def as_score(self, value: float | None) -> float:
        """Returns the value, negated if lower is better."""
        direction = (read_directions(self._run.folder) or {}).get(self._run.main_result)
        return math.nan if value is None else -value if direction == "min" else value

    def _add_score(self, step: int, score: float) -> None:
        batch = self.setting.checked.resolved.SOLVER.IMS_PER_BATCH
        self.trial.scores.append(score)
        self.trial.images.append(step * batch)
        self.trial.total_images = max(self._length(), step) * batch

    def _length(self) -> int:
        return read_length(self._run.folder) or read_scalars(self._run.folder / "metrics.jsonl").step

    def _read_scores(self) -> list[tuple[int, float]]:
        """Returns the step and score of each evaluation that another line follows, and so not of the run's last."""
        name, scores = f"val/{self._run.main_result}", []
        for line in (self._run.folder / "metrics.jsonl").read_bytes().split(b"\n")[:-2]:
            with suppress(ValueError):  # a machine that loses power can leave anything there
                if b'"val/' in line and name in (scalars := json.loads(line)):
                    scores.append((scalars["iter"], scalars[name]))
        return [(step, self.as_score(value)) for step, value in scores]
