"""What `predict`, `export`, `check-data`, `check-model` and `new` do for a multi-label classifier."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework import Task, UserError


class MultiLabelCommands(Task):
    """Implements the optional methods for a model that returns (N, K) logits, each with a sigmoid of its own."""

    template = Path(__file__).with_name("templates")
    generated_dataset = "shapes"
    uses_readers = True
    overfit_unit = "labels right"
    overfit_advice = "the logits are those that the loss was given, and the loss has the right sign and labels"

    def to_records(self, predictions: Any, threshold: float) -> list[list[dict[str, Any]]]:
        """Returns each image's classes whose sigmoid is at least `threshold`, best first."""
        if self._require_logits(predictions).isnan().any():
            raise FloatingPointError("The model's logits are NaN.")
        labels = predictions.argsort(dim=1, descending=True, stable=True)
        scores = predictions.double().sigmoid().gather(1, labels)
        return [
            [
                {"label": self.classes[label], "score": score}
                for label, score in zip(*row, strict=True)
                if score >= threshold
            ]
            for row in zip(labels.tolist(), scores.tolist(), strict=True)
        ]

    def target_to_records(self, target: Any) -> list[dict[str, Any]]:
        return [{"label": self.classes[label]} for label in torch.as_tensor(target).nonzero().flatten().tolist()]

    def export_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        return {"scores": self._require_logits(model(images)).sigmoid()}

    def import_outputs(self, outputs: dict[str, Tensor]) -> Tensor:
        """Returns logits. They stay finite where the sigmoid has rounded to 0 or 1."""
        return outputs["scores"].double().logit(eps=1e-15).float()

    def check_predictions(self, predictions: Any, count: int) -> str:
        super().check_predictions(self._require_logits(predictions), count)
        if len(predictions) != count:
            raise UserError(f"It returns {len(predictions)} rows of logits for {count} images. Return one for each.")
        return f"logits of the shape {tuple(predictions.shape)}"

    def count_correct(self, predictions: Tensor, targets: Tensor) -> tuple[int, int]:
        """Counts among the labels that are true or predicted, so that predicting none or all of them scores low."""
        predicted, true = predictions >= 0, targets >= 0.5
        return int((predicted & true).sum()), int((predicted | true).sum())

    def _require_logits(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] != len(self.classes):
            given = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserError(
                f"In evaluation the model returns {given}. Return logits of the shape (images, {len(self.classes)}), "
                "with the width taken from the constructor's `num_classes`."
            )
        return output
