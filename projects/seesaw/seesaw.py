"""The Seesaw loss (Wang et al., 2021), for an R-CNN's box head."""

import torch
from torch import Tensor
from torch.nn import functional

from framework.detection import CLASS_LOSSES


@CLASS_LOSSES.register("seesaw")
class Seesaw:
    """A softmax loss that weighs each wrong class, so that frequent classes do not drown out the rare ones.

    As in the paper, whether a region has an object is a question apart. Column 0 is the logit of its having none,
    and the softmax is over the classes alone.

    Args:
        p: the exponent of the mitigation, which spares a class that is rarer than the region's own.
        q: the exponent of the compensation, which punishes a class that scores above the region's own.
        min_score: the compensation divides by the own class's score, or by this if that is less.
    """

    def __init__(self, p: float = 0.8, q: float = 2.0, min_score: float = 0.01) -> None:
        self.p, self.q, self.min_score = p, q, min_score

    def __call__(self, logits: Tensor, targets: Tensor, class_counts: Tensor) -> Tensor:
        objectness = functional.binary_cross_entropy_with_logits(logits[:, 0], targets[:, 0], reduction="none")
        logits, targets = logits[:, 1:], targets[:, 1:]  # a background row's targets are now all 0, and so is its loss
        shifted = logits + self.log_factors(logits, targets.argmax(1, keepdim=True), class_counts)
        return objectness + functional.cross_entropy(shifted, targets, reduction="none")

    @torch.no_grad()
    def log_factors(self, logits: Tensor, labels: Tensor, class_counts: Tensor) -> Tensor:
        """Returns (R, K): the log of each class's factor in the softmax's denominator, given (R, 1) labels."""
        counts, scores = class_counts.clamp(min=1), logits.softmax(1)
        mitigation = (counts / counts[labels]).clamp(max=1)
        compensation = (scores / scores.gather(1, labels).clamp(min=self.min_score)).clamp(min=1)
        return self.p * mitigation.log() + self.q * compensation.log()

    def scores(self, logits: Tensor) -> Tensor:
        """Returns (R, K + 1) probabilities: the background's, and the rest as the softmax divides it."""
        background = logits[:, :1].sigmoid()
        return torch.cat([background, (1 - background) * logits[:, 1:].softmax(1)], 1)
