"""The built-in classification losses, and the layer through which a detector calls one.

A classification loss gets (R, C) `logits`, and `targets` of that shape, from 0 to 1. It returns (R,) or (R, C) values.
The classes are the last columns. In an R-CNN, column 0 is the background.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from ...keys import CLASS_LOSSES
from .call_parameters import asks_for
from .sizes import check_size
from .weighing import sum_rows


class ClassLoss(nn.Module):
    """Calls a classification loss and weighs its rows.

    Attributes:
        class_counts: (K,), the training set's objects of each class. It exists only if the loss asks for it, and
            `build_model` fills it.
    """

    class_counts: Tensor

    def __init__(self, loss: Callable[..., Tensor], num_classes: int) -> None:
        super().__init__()
        self.loss, self.needs_class_counts = loss, asks_for(loss, "class_counts")
        if self.needs_class_counts:
            self.register_buffer("class_counts", torch.zeros(num_classes), persistent=False)

    def forward(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum over the rows of (R, C) `logits`, each times its one of (R,) `weights`."""
        counts = {"class_counts": self.class_counts} if self.needs_class_counts else {}
        return sum_rows(self.loss(logits, targets, **counts), weights, "A classification loss")

    def scores(self, logits: Tensor, default: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the probabilities for (..., C) logits, by the loss's own `scores` if it has that."""
        return getattr(self.loss, "scores", default)(logits)


def one_hot(columns: Tensor, like: Tensor) -> Tensor:
    """Returns targets for (..., C) logits, with a 1 in each row's column. A negative column gives a row of zeros."""
    return (columns[..., None] == torch.arange(like.shape[-1], device=like.device)).to(like.dtype)


@CLASS_LOSSES.register("cross_entropy", part="ROI_CLASS_LOSS", check_arg=check_size)
def cross_entropy(logits: Tensor, targets: Tensor, weight: float = 1.0) -> Tensor:
    """For MODEL.ROI_CLASS_LOSS: the cross-entropy of a softmax over the background and the classes."""
    return weight * functional.cross_entropy(logits, targets, reduction="none")


@CLASS_LOSSES.register("focal", check_arg=check_size)
class FocalLoss:
    """The focal loss of a sigmoid for each column (Lin et al., 2017). `alpha` weighs the objects against the rest."""

    def __init__(self, alpha: float = 0.25, gamma: float = 2.0) -> None:
        self.alpha, self.gamma = alpha, gamma

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, targets, self.alpha, self.gamma)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
