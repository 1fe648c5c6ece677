"""The multi-label evaluator."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework import EVALUATORS, UserError


@EVALUATORS.register("multi_label")
class MultiLabelScores:
    """Mean average precision, F1 at a probability of 0.5, and each class's average precision, all in percent.

    `mAP` and `macro_F1` are means over the classes that some image has. `F1` pools all classes' decisions.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self._names = [f"AP-{name}" for name in classes]
        self.metrics = self.higher_is_better = ("mAP", "F1", "macro_F1", *self._names)
        self._logits: list[Tensor] = []
        self._truths: list[Tensor] = []

    def process(self, predictions: Tensor, targets: Tensor) -> None:
        """Takes (N, K) logits, and (N, K) targets that are 1 for a class that is present."""
        if not isinstance(predictions, Tensor) or predictions.shape != targets.shape:
            given = tuple(predictions.shape) if isinstance(predictions, Tensor) else f"a {type(predictions).__name__}"
            raise UserError(f"In evaluation the model returns logits of the shape {tuple(targets.shape)}, not {given}.")
        if predictions.isnan().any():
            raise FloatingPointError("The model's logits are NaN in evaluation.")
        self._logits.append(predictions.float())
        self._truths.append(targets >= 0.5)

    def compute(self) -> dict[str, float | None]:
        logits, truths = torch.cat(self._logits).numpy(), torch.cat(self._truths).numpy()
        present = np.flatnonzero(truths.any(0)).tolist()
        if not present:
            return dict.fromkeys(self.metrics)
        by_label = {label: 100 * _average_precision(logits[:, label], truths[:, label]) for label in present}
        hits, counts = ((logits >= 0) & truths).sum(0), (logits >= 0).sum(0) + truths.sum(0)
        return {
            "mAP": sum(by_label.values()) / len(by_label),
            "F1": 200 * hits.sum() / counts.sum(),
            "macro_F1": (200 * hits[present] / counts[present]).mean(),
            **{name: by_label.get(label) for label, name in enumerate(self._names)},
        }


def _average_precision(scores: NDArray[np.float32], truths: NDArray[np.bool_]) -> float:
    """Returns the mean, over the positives, of the precision at each one's score. Nothing is interpolated."""
    positives = np.sort(scores[truths])
    hits = len(positives) - np.searchsorted(positives, positives)
    return float((hits / (len(scores) - np.searchsorted(np.sort(scores), positives))).mean())
