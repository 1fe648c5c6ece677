"""Small components for the tests, written as a user would write them."""

import ctypes
import json
import multiprocessing
import os
import resource
import signal
import threading
import time
import zlib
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
    """Goes wrong at `event` of step `step` on one rank. With `marker`, only until that file has its process id."""

    def __init__(self, how: str, step: int, rank: int = 0, marker: Path | None = None, event="before_train_iter"):
        self.how, self.step, self.rank, self.marker = how, step, rank, marker
        self.steps_ahead = event == "before_train_iter"
        setattr(self, event, self.go_wrong)

    def go_wrong(self, runner):
        is_spent = self.marker and self.marker.exists()
        if (runner.iter + self.steps_ahead, runner.rank) != (self.step, self.rank) or is_spent:
            return
        if self.marker:
            self.marker.write_text(str(os.getpid()))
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
        if self.how == "hang":  # in native code, which no signal interrupts
            mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)
        while self.how == "wait" and not runner._received:
            time.sleep(0.01)
        if self.how == "terminate":
            signal.raise_signal(signal.SIGTERM)
        if self.how == "fill_disk":  # no file may pass 6 kB from here on, which only a checkpoint would
            while any(thread.name.startswith("checkpoint") for thread in threading.enumerate()):
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))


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


@HOOKS.register("own_tally")
class OwnTally(Hook):
    """Counts this process's images."""

    count = 0

    def after_train_iter(self, runner):
        self.count += runner.batch.size

    def after_run(self, runner):
        Path(f"tally_{runner.rank}").write_text(str(self.count))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@HOOKS.register("records_images")
class RecordsImages(Hook):
    def __init__(self, output_dir: Path):
        self.folder = output_dir

    def before_train_iter(self, runner):
        images = runner.batch[0][: runner.batch.size]
        with (self.folder / f"seen_{runner.rank}").open("a") as file:
            print(json.dumps([runner.iter + 1, [zlib.crc32(image.numpy().tobytes()) for image in images]]), file=file)


@HOOKS.register("swaps_weights")
class SwapsWeights(Hook):
    """Evaluates other weights than it trains, as a moving average does, and draws on the random numbers."""

    def before_eval(self, runner):
        self.bias = runner.model.head.bias.data
        runner.model.head.bias.data = torch.randn_like(self.bias)

    def after_eval(self, runner):
        runner.model.head.bias.data = self.bias


@HOOKS.register("dawdles")
class Dawdles(Hook):
    """Keeps a short run going until the file `hurry` exists."""

    def after_train_iter(self, runner):
        if not Path("hurry").exists():
            time.sleep(1.5 if runner.world_size == 1 else 0.3)


@HOOKS.register("thaw")
class Thaw(Hook):
    """Trains the backbone on steps 4 to 12 alone."""

    def before_train_iter(self, runner):
        runner.model.backbone.requires_grad_(3 <= runner.iter < 12)


@HOOKS.register("forks")
class Forks(Hook):
    """Has two processes of its own, and ends one as a pool does."""

    def before_run(self, runner):
        context = multiprocessing.get_context("fork")
        started = context.Barrier(3)
        children = [context.Process(target=lambda: (started.wait(), time.sleep(90)), daemon=True) for _ in range(2)]
        for child in children:
            child.start()
        started.wait()
        children[0].terminate()
        children[0].join(20)
        assert children[0].exitcode == -signal.SIGTERM


@STEPS.register("in_several_calls")
def in_several_calls(model, batch):
    images, labels = batch
    with torch.no_grad():
        model(images, labels)
    mirrored = model(images.flip(3), labels)["loss_cls"]
    return {**model(images, labels), "loss_mirrored": mirrored, "loss_features": model.backbone(images).square().mean()}


@EVALUATORS.register("tally")
class Tally:
    """How many labels it saw, and a number that depends on their order."""

    higher_is_better = ("seen",)

    def __init__(self):
        self.labels = []

    def process(self, predictions, targets):
        self.labels += targets.tolist()

    def compute(self):
        return {"seen": len(self.labels), "order": sum(place * label for place, label in enumerate(self.labels))}
