"""A step function with a teacher and an adapter, for any classifier of 3 x 8 x 8 images."""

import torch
from torch import nn

from framework import STEPS, Hook


def seeded(layer):
    generator = torch.Generator().manual_seed(3)
    for weight in layer.parameters():
        weight.data = torch.randn(weight.shape, generator=generator) / 8
    return layer


def adapted_losses(model, batch, adapter, teacher):
    images, labels = batch
    losses = model(images, labels)
    with torch.no_grad():
        wanted = teacher(images.flatten(1))
    # The model's loss is scaled by the adapter's outputs, so that each one's gradient depends on the other.
    found = adapter(images.mean((2, 3)))
    return {"loss_adapter": (found - wanted).square().mean(), "loss_cls": losses["loss_cls"] * (1 + adapter.bias[0])}


@STEPS.register("adapts")
class Adapts(Hook):
    """Makes its adapter at the time that `made` names."""

    def __init__(self, device, made: str = "constructor"):
        self.device, self.made, self.adapter = device, made, None
        self.teacher = seeded(nn.Linear(192, 4)).to(device)
        self.make("constructor")

    def make(self, now):
        if now == self.made and self.adapter is None:
            self.adapter = seeded(nn.Linear(3, 4)).to(self.device)

    def before_restore(self, runner):
        self.make("before_restore")

    def before_run(self, runner):
        self.make("before_run")

    def __call__(self, model, batch):
        self.make("call")
        return adapted_losses(model, batch, self.adapter, self.teacher)
