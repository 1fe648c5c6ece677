import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import MODELS, Prefetcher, build_model, make_data_loader, train
from framework.workbench.find_lr.curve import Curve
from framework.workbench.find_lr.ramp import Ramp
from tests.digits import command, contents
from tests.reports import where
from tests.runs import REPOSITORY, TOY
from tests.warm_start import visionrig

LEARNS = ("--config", TOY, "DATASETS.TRAIN.0.ARGS.length", 640, "SOLVER.IMS_PER_BATCH", 32)
LEARNS += ("--steps", 60, "--min-lr", 1e-4, "--max-lr", 100)


def find(capsys, *arguments):
    assert command("find-lr", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_the_curve_is_that_of_a_plain_loop_whatever_the_configs_schedule(toy, capsys):
    schedule = ("SOLVER.LR_SCHEDULER", "cosine", "SOLVER.WARMUP_ITERS", 20, "SOLVER.BACKBONE_MULTIPLIER", 0.5)
    hooks = ("HOOKS", "[early_stopping, profiler, {NAME: freeze, ARGS: {names: [head.bias]}}]")
    found = find(capsys, *LEARNS, *schedule, *hooks)

    cfg = toy("DATASETS.TRAIN.0.ARGS.length", 640, "SOLVER.IMS_PER_BATCH", 32)
    model, losses = copy.deepcopy(build_model(cfg)), []
    optimizer = torch.optim.SGD([{"params": model.backbone.parameters()}, {"params": model.head.weight}], momentum=0.9)
    rates = np.geomspace(1e-4, 100, 60)
    for rate, batch in zip(rates[:30], Prefetcher(make_data_loader(cfg), torch.device("cpu")), strict=False):
        for group, factor in zip(optimizer.param_groups, (0.5, 1), strict=True):
            group["lr"] = float(rate * factor)
        optimizer.zero_grad()
        (loss := model(*batch)["loss_cls"]).backward()
        optimizer.step()
        losses.append(loss.item())
    assert found["total_loss"][:30] == pytest.approx(losses, rel=1e-4)
    assert found["lr"] == pytest.approx(rates[: len(found["lr"])])


def test_it_draws_the_curve_and_neither_leaves_a_run_nor_resumes_one(toy, capsys):
    places = ("CHECKPOINT.DIR", "saved", "CHECKPOINT.REMOTE", "mirror", "CHECKPOINT.MODEL_FILE", "bare.pth")
    first = find(capsys, *LEARNS, *places)
    assert sorted(os.listdir()) == ["find_lr.png"]
    assert where(np.array(Image.open("find_lr.png").convert("RGB")).astype(int), "#d55e00").any(1).mean() > 0.7

    train(toy("SOLVER.MAX_ITER", 2))
    before = contents("output")
    capsys.readouterr()
    assert find(capsys, *LEARNS) == first
    assert contents("output") == before


def test_a_model_that_raises_once_it_has_diverged_still_gets_a_suggestion(capsys):
    @MODELS.register("touchy")
    class Touchy(MODELS.get("toy_net")):
        calls = 0

        def forward(self, images, targets=None):
            self.calls += 1
            if self.calls > 38:
                raise ValueError("matrix contains invalid numeric entries")
            return super().forward(images, targets)

    assert len(find(capsys, *LEARNS, "MODEL.NAME", "touchy")["lr"]) == 38


@pytest.mark.slow
def test_two_processes_find_what_one_does(capsys):
    alone = find(capsys, *LEARNS)
    result = visionrig("find-lr", *LEARNS, "--num-procs", 2)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(f"Suggested: SOLVER.BASE_LR {alone['suggested']:g}\n") == 1


@pytest.mark.real_data
def test_for_mnist_cnn_it_suggests_a_value_among_the_best_of_the_stored_grid(real_data, capsys):
    grid = json.loads((REPOSITORY / "benchmarks/results/find_lr_cpu.json").read_text())["adam"]["grid"]
    good = [each["lr"] for each in grid if each["top1"] > max(each["top1"] for each in grid) - 1]
    assert min(good) <= find(capsys, "--config", "mnist_cnn", "--data", real_data / "mnist")["suggested"] <= max(good)


def test_the_suggestion_is_on_the_valleys_slope_and_noise_alone_gives_none():
    ramp, random = Ramp(1e-7, 10, 201), np.random.default_rng(0)
    rates = np.geomspace(1e-7, 10, 201).tolist()
    valley, narrow = (2 - 0.5 ** (((np.log10(rates) + 2) / width) ** 2) for width in (1.5, 0.6))
    assert Curve(ramp, rates, valley.tolist()).suggestion == 1e-3
    assert Curve(ramp, rates, narrow.tolist()).suggestion == pytest.approx(
        10**-2.6, rel=0.15
    )  # where it is half as deep
    noisy = [Curve(ramp, rates, (valley + random.normal(0, 0.1, 201)).tolist()).suggestion for _ in range(20)]
    assert all(3e-4 < each < 3e-3 for each in noisy)
    flat = [Curve(ramp, rates, random.normal(2, 0.1, 201).tolist()).suggestion for _ in range(50)]
    assert flat.count(None) >= 48


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", 5], "--steps is from 20"),
        (["--min-lr", 1, "--max-lr", 0.1], "--min-lr is above 0 and below --max-lr"),
        (["--output", "curve.pdf"], "does not end in .png"),
        (["--output", "mine.png"], "mine.png would be replaced"),
        (["--steps", 20, "--max-lr", 1e-6], "The loss did not fall"),
    ],
)
def test_a_mistake_or_a_flat_curve_exits_2(arguments, message, capsys):
    Path("mine.png").write_bytes(b"a photo")
    assert command("find-lr", "--config", TOY, *arguments) == 2
    assert message in capsys.readouterr().err
