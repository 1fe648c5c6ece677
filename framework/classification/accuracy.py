"""The classification evaluator."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from torch import Tensor
from torch.nn import functional

from framework import EVALUATORS, Supplied, UserError, write_text

_MOST_IN_MATRIX = 5000  # classes, which make a file of 50 MB


@EVALUATORS.register("accuracy")
class Accuracy:
    """Top-1 and top-5 accuracy in percent, the mean cross-entropy, each class's accuracy, and a confusion matrix."""

    def __init__(self, classes: Sequence[str], results_folder: Annotated[Path | None, Supplied()] = None) -> None:
        self._classes, self._num_classes, self._folder = list(classes), len(classes), results_folder
        counts = Counter(classes)
        self._names = [
            f"top1-{name} ({label})" if counts[name] > 1 else f"top1-{name}" for label, name in enumerate(classes)
        ]
        self.metrics = ("top1", "top5", "loss", "mean_class_top1", *self._names)
        self.lower_is_better, self.higher_is_better = ("loss",), [name for name in self.metrics if name != "loss"]
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._images = self._top1 = self._top5 = 0
        self._loss = 0.0

    def process(self, predictions: Tensor, targets: Tensor) -> None:
        """Takes (N, K) logits and (N,) labels."""
        expected = (len(targets), self._num_classes)
        if not isinstance(predictions, Tensor) or predictions.shape != expected:
            given = tuple(predictions.shape) if isinstance(predictions, Tensor) else f"a {type(predictions).__name__}"
            raise UserError(f"In evaluation a classifier returns logits of the shape {expected}, not {given}.")
        if predictions.isnan().any():
            raise FloatingPointError("The model's logits are NaN in evaluation.")
        # A stable sort breaks ties towards the lower label, as argmax does.
        best = predictions.argsort(dim=1, descending=True, stable=True)[:, :5]
        hits = best == targets[:, None]
        self._pairs.update(zip(targets.tolist(), best[:, 0].tolist(), strict=True))
        self._images += len(targets)
        self._top1 += int(hits[:, 0].sum())
        self._top5 += int(hits.sum())
        self._loss += float(functional.cross_entropy(predictions.double(), targets, reduction="sum"))

    def compute(self) -> dict[str, float | None]:
        totals: Counter[int] = Counter()
        for (label, _), count in self._pairs.items():
            totals[label] += count
        by_label = {label: 100 * self._pairs[label, label] / total for label, total in totals.items()}
        if self._folder and self._num_classes <= _MOST_IN_MATRIX:
            self._write_matrix(self._folder / "confusion_matrix.json")
        return {
            "top1": 100 * self._top1 / self._images,
            "top5": 100 * self._top5 / self._images if self._num_classes >= 5 else None,
            "loss": self._loss / self._images,
            "mean_class_top1": sum(by_label.values()) / len(by_label),
            **{name: by_label.get(label) for label, name in enumerate(self._names)},
        }

    def _write_matrix(self, file: Path) -> None:
        """Writes a row for each true class, and a column for each predicted one."""
        counts = [[0] * self._num_classes for _ in self._classes]
        for (label, predicted), count in self._pairs.items():
            counts[label][predicted] = count
        rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in counts)
        write_text(file, f'{{"classes": {json.dumps(self._classes)},\n"counts": [\n{rows}\n]}}\n')
