"""Times a resume at step 10 and at step 100,000, and how long saving ResNet-50 holds training up."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

import framework as vr
from benchmarks.runs import write_record
from benchmarks.scaling import noise
from framework.config.node import Config

EARLY, LATE = 10, 100_000
MAX_RESUME_RATIO, MAX_STALL_RATIO = 1.2, 0.5


@vr.MODELS.register("linear")
class Linear(nn.Linear):
    def __init__(self) -> None:
        super().__init__(3, 1)

    def forward(self, images: Tensor, targets: Tensor | None = None) -> dict[str, Tensor]:  # type: ignore[override]
        return {"loss": super().forward(images.flatten(1)).square().mean()}


class _FirstStep(Exception):
    pass


@vr.HOOKS.register("clock")
class Clock(vr.Hook):
    """Notes the time from the end of each step's update to the start of the next step."""

    priority = "HIGHEST"
    gaps: dict[int, float]
    runner: vr.Runner
    ends_at_first_step = False

    def before_run(self, runner: vr.Runner) -> None:
        Clock.gaps, Clock.runner, self._ended = {}, runner, time.perf_counter()

    def before_train_iter(self, runner: vr.Runner) -> None:
        Clock.gaps[runner.iter] = time.perf_counter() - self._ended

    def after_train_iter(self, runner: vr.Runner) -> None:
        if Clock.ends_at_first_step:
            raise _FirstStep
        self._ended = time.perf_counter()


def config(folder: Path, size: int, *overrides: object) -> Config:
    cfg = vr.get_cfg()
    cfg.PLUGINS = [noise.__name__]
    data = {"TRAIN": [{"NAME": "noise", "ARGS": {"size": size}}]}
    cfg.merge_from_list(["OUTPUT_DIR", folder, "DATASETS", data, "HOOKS", "clock", "DATALOADER.NUM_WORKERS", 0])
    cfg.merge_from_list(["SOLVER", {"IMS_PER_BATCH": 2, "OPTIMIZER": {"ARGS": {"momentum": 0.9}}}, *overrides])
    return cfg


def resume_seconds(folder: Path, rounds: int) -> dict[int, float]:
    """From the call of `train` to the end of the first step. Importing PyTorch, which would hide it, is left out."""
    configs = {step: config(folder / str(step), 1, "MODEL.NAME", "linear") for step in (EARLY, LATE)}
    for step, cfg in configs.items():
        cfg.SOLVER.MAX_ITER = step
        vr.train(cfg)
        cfg.SOLVER.MAX_ITER = 2 * LATE
    Clock.ends_at_first_step = True
    seconds: dict[int, list[float]] = {step: [] for step in configs}
    for _ in range(rounds):
        for step, cfg in configs.items():
            started = time.perf_counter()
            try:
                vr.train(cfg)
            except _FirstStep:
                seconds[step].append(time.perf_counter() - started)
            assert Clock.runner.iter == step
    Clock.ends_at_first_step = False
    return {step: _median(each) for step, each in seconds.items()}


def stall_seconds(folder: Path, rounds: int) -> dict[str, float]:
    """Of a step that saves, over one that does not, and of writing the same state in place."""
    period = 8
    length = ("SOLVER.MAX_ITER", period * rounds + 1, "SOLVER.CHECKPOINT_PERIOD", period)
    vr.train(config(folder / "resnet50", 64, "MODEL.BACKBONE.NAME", "resnet50", *length))
    usual = _median(gap for step, gap in Clock.gaps.items() if step % period)
    plain = []
    for number in range(rounds):
        started = time.perf_counter()
        with (folder / f"plain_{number}.pth").open("wb") as file:
            torch.save(
                {"model": Clock.runner.model.state_dict(), "optimizer": Clock.runner.optimizer.state_dict()}, file
            )
            file.flush()
            os.fsync(file.fileno())
        plain.append(time.perf_counter() - started)
    return {
        "visionrig": _median(Clock.gaps[period * number] - usual for number in range(1, rounds + 1)),
        "torch_save": _median(plain),
    }


def _median(values: Iterable[float]) -> float:
    return round(statistics.median(values), 4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path("output/checkpoints_benchmark.json"))
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.output.parent) as folder:  # /tmp may be in memory
        stall = stall_seconds(Path(folder), args.rounds)
        resume = resume_seconds(Path(folder), 3 * args.rounds)
    resume_ratio, stall_ratio = resume[LATE] / resume[EARLY], stall["visionrig"] / stall["torch_save"]
    ratios = {"resume_ratio": round(resume_ratio, 3), "stall_ratio": round(stall_ratio, 3)}
    write_record(args.output, {"resume_seconds": resume, "stall_seconds": stall, **ratios})
    return 0 if resume_ratio <= MAX_RESUME_RATIO and stall_ratio < MAX_STALL_RATIO else 1
