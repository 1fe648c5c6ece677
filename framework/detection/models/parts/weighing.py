"""Chooses the rows that a loss gets, and sums the values that it returns for them."""

import torch
from torch import Tensor

from framework import UserError


class Rows:
    """The rows that a mask marks. Without static shapes the others are dropped, and with them they count as 0."""

    def __init__(self, is_kept: Tensor, is_static: bool) -> None:
        self._is_kept, self._axes = is_kept.flatten(), is_kept.ndim
        self._indices = None if is_static else torch.where(is_kept)  # waits for the device

    def of(self, values: Tensor) -> Tensor:
        """Returns (R, ...) rows of values whose first axes are the mask's. Only marked rows get a gradient."""
        if self._indices is not None:
            return values[self._indices]
        rows = values.flatten(0, self._axes - 1)
        # A weight of 0 would not do: a NaN in such a row's gradient would stay one.
        return self.fill(rows, rows.detach()) if rows.requires_grad else rows

    def fill(self, rows: Tensor, filler: Tensor | float) -> Tensor:
        """Returns (R, ...) `rows`, with `filler` in those that do not count."""
        return rows.where(_as_column(self._is_kept, rows), filler) if self._indices is None else rows

    def sum(self, values: Tensor, source: str, weights: Tensor | None = None) -> Tensor:
        """Returns the sum of the marked ones of (R, ...) `values`, each times its one of (R,) `weights`, if given."""
        if self._indices is None:
            _require_rows(values, self._is_kept, source)
        values = self.fill(values, 0)
        return values.sum() if weights is None else sum_rows(values, weights, source)

    def total(self, weights: Tensor | None = None) -> Tensor | int:
        """Returns the number of the marked rows, or the sum of their (R,) `weights`, or 1 if that is less."""
        if weights is not None:
            return weights.sum().clamp(min=1)
        return self._is_kept.sum().clamp(min=1) if self._indices is None else max(len(self._indices[0]), 1)


def sum_rows(values: Tensor, weights: Tensor, source: str) -> Tensor:
    """Returns the sum of (R, ...) `values`, each row times its weight. `source` names the loss in a message."""
    _require_rows(values, weights, source)
    return (values * _as_column(weights, values)).sum()


def _require_rows(values: Tensor, weights: Tensor, source: str) -> None:
    if values.shape[:1] != weights.shape:
        raise UserError(
            f"{source} has to return a value for each of its {len(weights)} rows, with no reduction, since the rows "
            f"are weighed. It returned the shape {tuple(values.shape)}."
        )


def _as_column(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.reshape(len(numbers), *[1] * (like.ndim - 1))
