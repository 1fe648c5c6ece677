"""Choosing the result that decides the best model or an early stop, and its direction."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.errors import UserError, suggest
from framework.metric_directions import Directions


@dataclass(frozen=True)
class Criteria:
    """What is known of the results before the first evaluation.

    Attributes:
        names: the results to come, or None unless every evaluator lists its `metrics`.
        directions: those that are declared, in the evaluators' order.
        best_metric, best_mode: TEST.BEST_METRIC or else the first result, if that is known; and TEST.BEST_MODE.
    """

    names: list[str] | None
    directions: Directions
    best_metric: str
    best_mode: str | None

    def check(self, metric: str, mode: str | None, key: str, mode_key: str) -> None:
        """Refuses a `metric`, set by `key`, that is not among the results or that has no direction."""
        if self.names != []:  # a test set with no annotations gives no results
            self.choose(metric, mode, self.names, key, mode_key)

    def choose(
        self, metric: str, mode: str | None, names: Sequence[str] | None, key: str, mode_key: str
    ) -> tuple[str, str]:
        """Returns the deciding result and its direction. Where `metric` is empty, it is the best model's."""
        best = self.best_metric or next(iter(names or ()), "")
        metric = metric or best
        if metric and names is not None and metric not in names:
            raise UserError(f"{key}: there is no result {metric!r}. {suggest(metric, names)}")
        mode = mode or (self.best_mode if metric == best else None) or self.directions.get(metric)
        if not mode:
            name, shown = (metric, repr(metric)) if metric else ("NAME", "the first result")
            raise UserError(
                f"{key}: nothing says whether lower or higher is better for {shown}. "
                f'Add `lower_is_better = ("{name}",)` or `higher_is_better = ("{name}",)` to its evaluator\'s class, '
                f"or set {mode_key} to min or max."
            )
        return metric, mode
