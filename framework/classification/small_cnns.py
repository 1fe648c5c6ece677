"""The small classifiers of the MNIST and CIFAR-10 recipes.

Both pool before the ReLU, which gives the same values as after it from a quarter of the work.
"""

from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS, UserError


class _SmallCnn(nn.Module):
    """Runs a subclass's convolutions, each with 2×2 max-pooling and a ReLU, and then `fc1`, a ReLU and `fc2`."""

    conv1: nn.Conv2d
    fc1: nn.Linear
    fc2: nn.Linear
    input_shape: tuple[int, int, int]

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        if images.shape[1:] != (shape := (self.conv1.in_channels, *self.input_shape[1:])):
            raise UserError(f"This model takes images of the shape {shape}, not {tuple(images.shape[1:])}.")
        for layer in self.children():
            if isinstance(layer, nn.Conv2d):
                images = functional.max_pool2d(layer(images), 2).relu()
        logits = self.fc2(self.fc1(images.flatten(1)).relu())
        if self.training and targets is not None:
            return {"loss_cls": functional.cross_entropy(logits, targets)}
        return logits


@MODELS.register("mnist_cnn", channels_last=True)
class MnistCnn(_SmallCnn):
    """Two convolutions and two linear layers, for grey images of 28×28."""

    input_shape = (1, 28, 28)

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.fc1 = nn.Linear(32 * 7 * 7, 128)
        self.fc2 = nn.Linear(128, num_classes)


@MODELS.register("cifar10_cnn", channels_last=True, reads_processor=True)
class Cifar10Cnn(_SmallCnn):
    """Three convolutions and two linear layers, for colour images of 32×32.

    It has no BatchNorm or dropout, so it learns the same on any number of processes.
    """

    input_shape = (3, 32, 32)

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.conv3 = nn.Conv2d(64, 64, 3, padding=1)
        self.fc1 = nn.Linear(64 * 4 * 4, 128)
        self.fc2 = nn.Linear(128, num_classes)
        # From PyTorch's smaller default weights, SGD at the recipe's learning rate needs epochs to get going.
        for layer in (self.conv1, self.conv2, self.conv3, self.fc1):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
