"""The built-in multi-label classifier."""

import math
from typing import Annotated

from torch import Tensor, nn
from torch.nn import functional

from framework import BACKBONES, MODELS
from framework.classification import Classifier


@MODELS.register("multi_label_classifier", task="multi_label", channels_last=True)
class MultiLabelClassifier(Classifier):
    """A backbone, average pooling and one linear layer, trained by binary cross-entropy."""

    def __init__(self, backbone: Annotated[nn.Module, BACKBONES], num_classes: int) -> None:
        super().__init__(backbone, num_classes)
        # Most labels are absent. Starting at one label an image spares the first steps from learning only that.
        nn.init.constant_(self.head.bias, -math.log(max(num_classes - 1, 1)))

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        logits = super().forward(images)
        assert isinstance(logits, Tensor)
        if self.training and targets is not None:
            return {
                "loss_cls": functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)
            }
        return logits
