"""The confidence interval of a difference between two settings' means."""

import math
import statistics
import warnings
from collections.abc import Sequence

ERROR_RATE = 0.05  # the most chance that a report on equal settings claims any difference


def difference_interval(values: Sequence[float], baseline: Sequence[float], level: float) -> tuple[float, float] | None:
    """Returns Welch's interval for the mean of `values` less that of `baseline`, or None if their spread is unknown.

    Seeds that all agree have no known spread either: on a small test set, two often do so by chance.
    """
    if min(len(values), len(baseline)) < 2 or len(set(values)) == len(set(baseline)) == 1:
        return None
    from scipy import stats  # which takes a second, and single runs do not need

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of one side's values being equal
        low, high = stats.ttest_ind(values, baseline, equal_var=False).confidence_interval(level)
    return float(low), float(high)


def fold_interval(differences: Sequence[float], folds: int, level: float) -> tuple[float, float] | None:
    """Returns the interval for the mean of differences on some of K `folds`, or None if their spread is unknown.

    Folds share most of their training images, so their differences are correlated, and a paired t-test claims too much.
    Nadeau and Bengio (2003) add to the variance the ratio of test images to training images, which is 1 / (K - 1).
    """
    if len(differences) < 2 or all(math.isclose(each, differences[0], abs_tol=1e-12) for each in differences):
        return None
    from scipy import stats

    mean, count = statistics.fmean(differences), len(differences)
    error = math.sqrt(statistics.variance(differences) * (1 / count + 1 / (folds - 1)))
    low, high = stats.t.interval(level, count - 1, mean, error)
    return float(low), float(high)
