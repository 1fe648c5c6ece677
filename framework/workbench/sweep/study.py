"""Asks Optuna for a search's next values, and decides whether to stop a trial.

Each answer depends on the recorded trials alone, so a search that resumes goes on as it would have.
"""

import bisect
import math
import random
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from framework.workbench.sweep.record import Trial
from framework.workbench.sweep.search_file import Range

Values = dict[str, int | float | str]

_MOST_DRAWS = 300  # for values that no trial has had
# TPE would pass over a failed trial, and try such values again. One that was stopped with no score ranks last.
_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
}


class Study:
    """Wraps Optuna's TPE sampler. A range whose ends are both `int` gives whole numbers."""

    def __init__(self, space: Mapping[str, Range | list[str]], random_trials: int, seed: int) -> None:
        self._space, self._random_trials, self._seed = space, random_trials, seed
        self._distributions = {key: _distribution(each) for key, each in space.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)

    def contains(self, values: Values) -> bool:
        return values.keys() == self._space.keys() and all(
            not isinstance(values[key], str) and each.low <= float(values[key]) <= each.high
            if isinstance(each, Range)
            else values[key] in each
            for key, each in self._space.items()
        )

    def suggest(self, trials: Sequence[Trial]) -> Values | None:
        """Returns values that none of the trials has, or None if there seem to be no more."""
        seed = random.Random(f"{self._seed} {len(trials)}").getrandbits(32)
        with warnings.catch_warnings(action="ignore"):  # of the liar being experimental
            sampler = optuna.samplers.TPESampler(n_startup_trials=self._random_trials, constant_liar=True, seed=seed)
        study = self._study(trials, sampler)
        for _ in range(_MOST_DRAWS):
            values = {key: self._rounded(key, each) for key, each in study.ask(self._distributions).params.items()}
            if all(values != trial.values for trial in trials):
                return values
            if study.sampler is sampler:
                study.sampler = optuna.samplers.RandomSampler(seed)
        return None

    def is_poor(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Tells whether its best score so far is under the median that the finished trials had by then.

        "Then" is after as many images, since at equal steps a small batch has seen fewer. For a shorter trial, it is
        after the same share of its length, so that its low final learning rate does not count for it.
        """
        seen = trial.images[-1]
        finished = [
            _score_by(each, min(seen, seen * each.total_images // trial.total_images))
            for each in trials
            if each.state == "finished"
        ]
        best = max(_comparable(score) for score in trial.scores)
        return len(finished) >= self._random_trials and best < statistics.median(finished)

    def _study(self, trials: Sequence[Trial], sampler: Any) -> Any:
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(map(self._frozen, trials))
        return study

    def _frozen(self, trial: Trial) -> Any:
        by_images = dict(zip(trial.images, trial.scores, strict=False))  # TPE ranks stopped trials by how far they got
        return create_trial(
            state=_STATES[trial.state],
            params=trial.values,
            distributions=self._distributions,
            value=trial.scores[-1] if trial.state == "finished" else None,
            intermediate_values={} if trial.state == "failed" else by_images,
        )

    def _rounded(self, key: str, value: Any) -> Any:
        """Keeps three digits of a real number, or of its place in a narrow range, so that it reads well in a table."""
        each = self._space[key]
        if not (isinstance(each, Range) and isinstance(value, float)):
            return value
        scale = min(each.high - each.low, value if each.is_log else math.inf)
        return min(max(round(value, 2 - math.floor(math.log10(scale))), each.low), each.high)


def _score_by(trial: Trial, images: int) -> float:
    """Returns the trial's latest score after that many images. Before its first evaluation, it beats nothing."""
    count = bisect.bisect_right(trial.images, images)
    return _comparable(trial.scores[count - 1]) if count else -math.inf


def _comparable(score: float) -> float:
    return -math.inf if math.isnan(score) else score


def _distribution(each: Range | list[str]) -> Any:
    if not isinstance(each, Range):
        return CategoricalDistribution(each)
    kind = IntDistribution if isinstance(each.low, int) and isinstance(each.high, int) else FloatDistribution
    return kind(each.low, each.high, log=each.is_log)
