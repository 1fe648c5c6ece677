"""What `predict`, `export`, `check-data`, `check-model` and `new` do for a classifier."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from framework import Task, UserError

_CLASSES_LISTED, _CLASSES_DRAWN = 5, 3


class ClassificationCommands(Task):
    """Implements the optional methods for a model that returns (N, K) logits, of which one class is right."""

    template = Path(__file__).with_name("templates")
    generated_dataset = "shapes"
    uses_readers = True
    one_label_per_image = True
    overfit_unit = "images right"
    overfit_advice = "the logits are those that the loss was given, and the loss has the right sign and labels"

    def to_records(self, predictions: Any, threshold: float) -> list[list[dict[str, Any]]]:
        """Returns each image's five likeliest classes, with their softmax scores."""
        if not isinstance(predictions, Tensor) or predictions.shape[1:] != (len(self.classes),):
            raise UserError(f"In evaluation a classifier returns logits of the shape (images, {len(self.classes)}).")
        if predictions.isnan().any():
            raise FloatingPointError("The model's logits are NaN.")
        labels = predictions.argsort(dim=1, descending=True, stable=True)[:, :_CLASSES_LISTED]
        scores = predictions.double().softmax(1).gather(1, labels)
        return [
            [{"label": self.classes[label], "score": score} for label, score in zip(*row, strict=True)]
            for row in zip(labels.tolist(), scores.tolist(), strict=True)
        ]

    def target_to_records(self, target: Any) -> list[dict[str, Any]]:
        return [{"label": self.classes[int(target)]}]

    def draw(self, image: Image.Image, records: list[dict[str, Any]], scale: float, threshold: float) -> Image.Image:
        """Draws the three likeliest classes, however low their scores."""
        return super().draw(image, records[:_CLASSES_DRAWN], scale, 0.0)

    def export_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        logits = model(images)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise UserError("In evaluation a classifier returns a tensor of logits, of the shape (images, classes).")
        return {"logits": logits}

    def import_outputs(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs["logits"]

    def check_predictions(self, predictions: Any, count: int) -> str:
        logits, expected = predictions, (count, len(self.classes))
        if not isinstance(logits, Tensor) or logits.shape != expected:
            given = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"In evaluation it returns {given}. Return logits of the shape {expected}, with the width taken from "
                "the constructor's `num_classes`."
            )
        super().check_predictions(logits, count)
        if (logits >= 0).all() and torch.allclose(logits.sum(1), logits.new_ones(()), atol=1e-4):
            raise UserError(
                "It returns probabilities. Take the softmax out: cross_entropy and evaluation apply their own."
            )
        return f"logits of the shape {expected}"

    def count_correct(self, predictions: Tensor, targets: Tensor) -> tuple[int, int]:
        return int((predictions.argmax(1) == targets).sum()), len(targets)
