"""Small components for the tests, written as a user would write them."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torchvision.transforms import v2

from framework import DATASETS, EVALUATORS, HOOKS, MODELS, STEPS, TRANSFORMS, Hook

TRANSFORMS.register("toy_flip")(v2.RandomHorizontalFlip)
TRANSFORMS.register("toy_jitter")(v2.ColorJitter)


@DATASETS.register("toy")
class Toy:
    """Noise whose brightness gives the class away."""

    def __init__(self, length: int = 21, num_labels: int = 3, seed: int = 0):
        self.classes = [f"class {label}" for label in range(num_labels)]
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(num_labels, (length,), generator=generator)
        noise = torch.randint(128, (length, 3, 8, 8), generator=generator)
        self.images = (noise + self.labels.view(-1, 1, 1, 1) * (127 // num_labels)).to(torch.uint8)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], int(self.labels[index])


@MODELS.register("toy_net", channels_last=True)
class ToyNet(nn.Module):
    def __init__(self, num_classes: int, batch_norm: bool = False, dropout: float = 0.0, spare: bool = False):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(16, num_classes)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, images, targets=None):
        logits = self.head(self.dropout(self.norm(self.backbone(images))))
        return {"loss_cls": nn.functional.cross_entropy(logits, targets)} if self.training else logits


@HOOKS.register("sabotage")
class Sabotage(Hook):
    """Goes wrong before step `step` on one rank. With `marker`, only until that file exists."""

    def __init__(self, how: str, step: int, rank: int = 0, marker: Path | None = None):
        self.how, self.step, self.rank, self.marker = how, step, rank, marker

    def before_train_iter(self, runner):
        if (runner.iter + 1, runner.rank) != (self.step, self.rank) or (self.marker and self.marker.exists()):
            return
        if self.marker:
            self.marker.touch()
        if self.how == "raise":
            raise ZeroDivisionError("planted")
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "nan":
            runner.batch[0].fill_(float("nan"))
        if self.how == "stop":
            runner.request_stop()
        if self.how == "sleep":
            time.sleep(600)


@HOOKS.register("step_counter")
class StepCounter(Hook):
    def __init__(self, output_dir: Path):
        self.file = output_dir / "counter.json"
        self.counts = {"steps": 0, "epochs_begun": 0, "epochs_ended": 0, "evaluations": 0}

    def before_train_epoch(self, runner):
        self.counts["epochs_begun"] += 1

    def after_train_iter(self, runner):
        self.counts["steps"] += 1

    def after_train_epoch(self, runner):
        self.counts["epochs_ended"] += 1

    def after_eval(self, runner):
        self.counts["evaluations"] += 1

    def after_run(self, runner):
        if runner.rank == 0:
            self.file.write_text(json.dumps(self.counts))

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = state


@HOOKS.register("thaw")
class Thaw(Hook):
    """Trains the backbone on steps 4 to 12 alone."""

    def before_train_iter(self, runner):
        runner.model.backbone.requires_grad_(3 <= runner.iter < 12)


@STEPS.register("around_the_wrapper")
def around_the_wrapper(model, batch):
    return getattr(model, "module", model)(*batch)


@EVALUATORS.register("tally")
class Tally:
    """How many labels it saw, and a number that depends on their order."""

    def __init__(self):
        self.labels = []

    def process(self, predictions, targets):
        self.labels += targets.tolist()

    def compute(self):
        return {"seen": len(self.labels), "order": sum(place * label for place, label in enumerate(self.labels))}
