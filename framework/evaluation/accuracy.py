"""The classification evaluator."""

from torch import Tensor
from torch.nn import functional

from framework.errors import UserError
from framework.registry import EVALUATORS


@EVALUATORS.register("accuracy")
class Accuracy:
    """Top-1 and top-5 accuracy in percent, and the mean cross-entropy."""

    metrics = ("top1", "top5", "loss")

    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes
        self._images = self._top1 = self._top5 = 0
        self._loss = 0.0

    def process(self, predictions: Tensor, targets: Tensor) -> None:
        """(N, K) logits and (N,) labels."""
        expected = (len(targets), self._num_classes)
        if not isinstance(predictions, Tensor) or predictions.shape != expected:
            given = tuple(predictions.shape) if isinstance(predictions, Tensor) else f"a {type(predictions).__name__}"
            raise UserError(f"In evaluation a classifier returns logits of the shape {expected}, not {given}.")
        if predictions.isnan().any():
            raise FloatingPointError("The model's logits are NaN in evaluation.")
        # A stable sort breaks ties towards the lower label, as argmax does.
        hits = predictions.argsort(dim=1, descending=True, stable=True)[:, :5] == targets[:, None]
        self._images += len(targets)
        self._top1 += int(hits[:, 0].sum())
        self._top5 += int(hits.sum())
        self._loss += float(functional.cross_entropy(predictions.double(), targets, reduction="sum"))

    def compute(self) -> dict[str, float | None]:
        return {
            "top1": 100 * self._top1 / self._images,
            "top5": 100 * self._top5 / self._images if self._num_classes >= 5 else None,
            "loss": self._loss / self._images,
        }
