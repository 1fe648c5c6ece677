"""A student that is far smaller than its teacher."""

from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS


@MODELS.register("small_student")
class SmallStudent(nn.Module):
    """Two thin convolutions and a linear head."""

    def __init__(self, num_classes: int, channels: int = 1, width: int = 8) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, width, 5, 2, 2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(2 * width * 7 * 7, num_classes)),
        )

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        logits = self.layers(images)
        if self.training and targets is not None:
            return {"loss_cls": functional.cross_entropy(logits, targets)}
        return logits
