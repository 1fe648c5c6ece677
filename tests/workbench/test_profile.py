import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from framework import BATCH_TRANSFORMS, STEPS, TRANSFORMS, make_data_loader, train
from framework.cli import main
from framework.engine import runner
from framework.hooks import throughput
from framework.resolve import resolve_config
from framework.workbench.profile import timing
from framework.workbench.profile.advice import find_bottleneck, suggest_changes
from framework.workbench.profile.timing import Throughput
from tests.photos import on_photos, write_photos
from tests.runs import BLOCKS, REPOSITORY, TOY


@pytest.fixture
def naps(monkeypatch):
    """Registers a transform, a batch transform and a step that take 40 ms an image. All else takes 1 ms a reading."""
    clock = SimpleNamespace(now=0.0)

    def nap(seconds):
        clock.now += seconds
        return clock.now

    for module in (timing, runner, throughput):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: nap(0.001)))
    TRANSFORMS.register("naps")(lambda sample: nap(0.04) and sample)
    BATCH_TRANSFORMS.register("naps")(lambda images, draws: nap(0.04 * len(images)) and images)
    STEPS.register("naps")(lambda model, batch: nap(0.04 * len(batch[1])) and model(*batch))


@pytest.mark.usefixtures("naps")
@pytest.mark.parametrize(
    ("key", "slowest"),
    [("INPUT.TRAIN_TRANSFORMS", "loader"), ("SOLVER.STEP", "model"), ("INPUT.BATCH_TRANSFORMS", "model")],
)
def test_it_names_the_part_that_is_slow_and_writes_nothing(capsys, key, slowest):
    assert main(["profile", "--config", str(TOY), "--seconds", "0.5", "--json", key, "naps"]) == 0
    found = json.loads(capsys.readouterr().out)
    rates = found["images_per_second"]
    assert rates[slowest] == pytest.approx(25, rel=0.1)
    assert rates["together"] <= 25 < max(rates.values())
    assert found["bottleneck"] == slowest
    assert (found["data_wait_share"] > 0.5) == (key != "SOLVER.STEP")
    assert key == "SOLVER.STEP" or key in [change["key"] for change in found["changes"]]
    assert os.listdir() == []


@pytest.mark.slow
def test_a_detector_is_profiled_and_json_has_standard_output_to_itself(blocks):
    command = [sys.executable, "-m", "framework", "profile", "--config", BLOCKS, "--seconds", "0.1", "--json"]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}))
    assert min(found["images_per_second"].values()) > 0


@pytest.mark.parametrize(
    ("rates", "slowest", "first"),
    [
        (Throughput(100, 900, 100, 0.9), "loader", "DATALOADER.CACHE"),
        (Throughput(1000, 900, 500, 0.1), "cores", "DATALOADER.CACHE"),
        (Throughput(9000, 900, 890, 0.0), "model", "MODEL.CHANNELS_LAST"),
    ],
)
def test_the_advice_fits_and_can_be_typed_as_it_stands(rates, slowest, first):
    write_photos()
    settings = ("MODEL.CHANNELS_LAST", False, "SOLVER.PRECISION", "auto", "INPUT.REDUCED_DECODING", False)
    cfg, cpu = resolve_config(on_photos(*settings)), torch.device("cpu")
    advice = suggest_changes(cfg, cpu, make_data_loader(cfg), rates)
    assert (find_bottleneck(rates), advice[0].key) == (slowest, first)
    followed = resolve_config(
        on_photos(*settings, *(word for each in advice if each.value for word in (each.key, each.value)))
    )
    assert all(cfg.at(each.key) != followed.at(each.key) for each in advice if each.value)
    assert first not in [each.key for each in suggest_changes(followed, cpu, make_data_loader(followed), rates)]


@pytest.mark.usefixtures("naps")
@pytest.mark.parametrize(("key", "warnings"), [("INPUT.TRAIN_TRANSFORMS", 1), ("SOLVER.STEP", 0)])
def test_a_run_that_waits_for_data_says_so_once(toy, key, warnings):
    train(toy(key, "naps", "SOLVER.MAX_EPOCHS", 16, "DATASETS.TEST", "[]"))
    assert Path("output/toy/log.txt").read_text().count("This run waits for data") == warnings
