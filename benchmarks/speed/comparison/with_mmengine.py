"""A job in MMEngine's Runner, as its "15 minutes" and "Speed up Training" guides advise, logging every 50 steps."""

from contextlib import nullcontext
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from benchmarks.speed.comparison.jobs import Job, end_epoch, from_arguments


class Model(BaseModel):
    def __init__(self, job: Job, precision: str) -> None:
        super().__init__(data_preprocessor={"type": "BaseDataPreprocessor", "non_blocking": True})
        self.model, self.precision = job.model, precision

    def forward(self, images: Any, targets: Any, mode: str) -> dict[str, torch.Tensor]:
        # Its AmpOptimWrapper refuses a CPU, and bf16 has no need of that one's loss scaler.
        with torch.autocast("cpu", torch.bfloat16) if self.precision == "bf16" else nullcontext():
            first, *others = self.model(images, targets).values()
        return {"loss": sum(others, first)}


class Clock(Hook):
    priority = "HIGHEST"

    def __init__(self, job: Job) -> None:
        self.job = job

    def before_train(self, runner: Runner) -> None:
        self.job.announce()

    def after_train_epoch(self, runner: Runner) -> None:
        end_epoch(runner.epoch + 1)


def main() -> None:
    job, args = from_arguments()
    model = Model(job, args.precision)
    Runner(
        model,
        str(args.output),
        train_dataloader=job.batches,
        optim_wrapper=OptimWrapper(job.make_optimizer(model.parameters())),
        train_cfg={"by_epoch": True, "max_epochs": args.epochs},
        default_hooks={"logger": {"type": "LoggerHook", "interval": 50}},
        custom_hooks=[Clock(job)],
    ).train()


if __name__ == "__main__":
    main()
