"""A whole task with a float target: the mean brightness of an image."""

import torch
from torch import nn

from framework import DATASETS, EVALUATORS, MODELS, TASKS, Task


@TASKS.register("brightness")
class Brightness(Task):
    evaluators = ("absolute_error",)


@DATASETS.register("noise")
def noise(length: int = 23):
    levels = [(37 * index % 100) / 100 for index in range(length)]
    return [((255 * level * torch.rand(3, 8, 8)).to(torch.uint8), level) for level in levels]


@MODELS.register("meter", task="brightness")
class Meter(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, images, targets=None):
        level = super().forward(images.mean((2, 3)))[:, 0]
        return {"loss": nn.functional.mse_loss(level, targets)} if self.training else level


@EVALUATORS.register("absolute_error")
class AbsoluteError(list):
    lower_is_better = ("error",)

    def process(self, predictions, targets):
        self += (predictions - targets).abs().tolist()

    def compute(self):
        return {"error": sum(self) / len(self)}
