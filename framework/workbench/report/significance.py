"""The confidence interval of a difference between two settings' means."""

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
