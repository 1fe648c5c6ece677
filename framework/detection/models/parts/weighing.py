"""Sums the values that a loss returns for its rows."""

from torch import Tensor

from framework import UserError


def sum_rows(values: Tensor, weights: Tensor, source: str) -> Tensor:
    """Returns the sum of (R, ...) `values`, each row times its weight. `source` names the loss in a message."""
    if values.shape[:1] != weights.shape:
        raise UserError(
            f"{source} has to return a value for each of its {len(weights)} rows, with no reduction, since the rows "
            f"are weighed. It returned the shape {tuple(values.shape)}."
        )
    return (values * weights.reshape(len(weights), *[1] * (values.ndim - 1))).sum()
