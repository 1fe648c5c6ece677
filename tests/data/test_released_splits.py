"""Runs of the release 0da0089, and the weights that are fine-tuned from them, keep their split."""

import shutil

import pytest
import torch

from framework import train
from framework.eval_only import evaluate
from tests.data.test_holdout import scored_images
from tests.data.test_near_copies import RESIZED, on_photos, pan, photo, save
from tests.releases import check_out, run_release
from tests.runs import results

pytestmark = [pytest.mark.slow, pytest.mark.git]

WRITE_RUNS = """
import sys
from framework.cli import main

for data in ("clips", "repeated"):
    assert main(["train", "--config", "mnist_cnn", "--data", data, "OUTPUT_DIR", f"of_{data}", *sys.argv[1:]]) == 0
"""


def test_they_keep_near_copies_on_both_sides_and_a_validation_split_that_repeats_training():
    for seed, name in enumerate("ab"):
        save([image for clip in range(5) for image in pan(photo([seed, clip]), 6)], f"clips/{name}")
    for split in ("train", "val"):
        shutil.copytree("clips", f"repeated/{split}")
    settings = [
        "SOLVER.MAX_ITER",
        "6",
        "SOLVER.IMS_PER_BATCH",
        "16",
        "DATALOADER.NUM_WORKERS",
        "0",
        "MODEL.DEVICE",
        "cpu",
    ]
    release = check_out("0da0089")
    run_release(release, WRITE_RUNS, *settings, *RESIZED)

    for data in ("clips", "repeated"):
        run, weights = ("DATASETS.ROOT", data, "OUTPUT_DIR", f"of_{data}"), f"of_{data}/model_final.pth"
        before, loss, count = torch.load(weights), results(f"of_{data}")["loss"], scored_images(f"of_{data}")
        assert before["format"] == 6
        assert evaluate(on_photos(*run))["loss"] == pytest.approx(loss, abs=1e-5)
        tuning = ("MODEL.WEIGHTS", weights, "SOLVER.BASE_LR", 0, "OUTPUT_DIR", f"tuned_{data}")
        assert train(on_photos(*run, *tuning))["loss"] == pytest.approx(loss, abs=1e-5)
        for steps in (7, 8):  # the second resumes from what this version has made of the run
            train(on_photos(*run, "SOLVER.MAX_ITER", steps))
            assert scored_images(f"of_{data}") == count
        assert evaluate(on_photos(*run))["loss"] == pytest.approx(results(f"of_{data}")["loss"], abs=1e-5)
        assert train(on_photos(*run, "OUTPUT_DIR", f"new_{data}"))
        assert torch.load(f"new_{data}/model_final.pth")["split"]["held_out"] != before.get("split", {}).get("held_out")
