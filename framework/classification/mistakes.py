"""Finding the test images that a classifier gets most wrong, in memory that does not grow with the set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_IMAGES_KEPT, _CLASSES_KEPT = 12, 3


class ClassifierMistakes:
    """Ranks images by how unlikely their true class is. Of equals, the first in the dataset is kept."""

    threshold = None
    picture_side = 256

    def __init__(self, classes: list[str]) -> None:
        self._classes = classes
        self._worst: list[tuple[float, int, int, NDArray[np.float32]]] = []

    def add(self, indices: list[int], logits: Any, labels: Tensor) -> None:
        # With an evaluator of its own, a model may predict anything.
        if not isinstance(logits, Tensor) or logits.shape != (len(indices), len(self._classes)):
            return
        logs = logits.float().log_softmax(1).nan_to_num(nan=-np.inf).numpy()
        of_truth = logs[np.arange(len(logs)), labels.numpy()]
        for row in np.argsort(of_truth, kind="stable")[:_IMAGES_KEPT].tolist():
            self._worst.append((float(of_truth[row]), indices[row], int(labels[row]), logs[row].copy()))
        self._worst = sorted(self._worst, key=lambda entry: entry[:2])[:_IMAGES_KEPT]

    def worst(self) -> dict[int, dict[str, Any]]:
        """Returns the worst images' true and likeliest classes, by index in the dataset."""
        return {index: self._describe(label, logs) for _, index, label, logs in self._worst}

    def _describe(self, truth: int, logs: NDArray[np.float32]) -> dict[str, Any]:
        def item(label: int) -> dict[str, Any]:
            verdict = "right" if label == truth else "wrong"
            return {"name": self._classes[label], "verdict": verdict, "score": float(np.exp(logs[label]))}

        likeliest = np.argsort(-logs, kind="stable")[:_CLASSES_KEPT].tolist()
        return {"truth": [item(truth)], "predicted": [item(label) for label in likeliest]}
