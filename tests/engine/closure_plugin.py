"""SGD that steps by its closure's gradients, and components that use every random generator."""

import random

import numpy as np
import torch

from framework import HOOKS, OPTIMIZERS, STEPS, Hook

OPTIMIZERS.register("lbfgs", closure=True)(torch.optim.LBFGS)


@OPTIMIZERS.register("once")
class Once(torch.optim.SGD):
    loss = 0.0

    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.9)


@OPTIMIZERS.register("again", closure=True)
class Again(Once):
    @torch.no_grad()
    def step(self, closure):
        assert all(weight.grad is not None for group in self.param_groups for weight in group["params"])
        closure()
        torch.rand(3)
        self.loss = closure()
        super().step()


@STEPS.register("noisy")
def noisy(model, batch):
    images, labels = batch
    return model(images + random.random() + np.random.rand() + torch.randn_like(images), labels)


@HOOKS.register("closure_loss")
class ClosureLoss(Hook):
    def after_train_iter(self, runner):
        runner.add_scalar("closure_loss", runner.optimizer.loss)
