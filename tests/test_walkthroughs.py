"""Runs each walk-through's own files and commands, with a small model and a few steps."""

import csv
import json
import shlex
from pathlib import Path

import pytest

from tests.block_files import write_blocks
from tests.photos import write_photos
from tests.runs import REPOSITORY, final_weights, metrics, results
from tests.test_docs import code_blocks
from tests.warm_start import visionrig

pytestmark = pytest.mark.slow

DATA = Path("path/to/data")
SHORT = {"SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 4, "LOG_INTERVAL": 1, "DATALOADER.NUM_WORKERS": 0}
SMALL_IMAGES = {"INPUT.SIZE": 32, "INPUT.MIN_SIZE_TRAIN": 64, "INPUT.MIN_SIZE_TEST": 64}
SMALL_BACKBONE = {
    "PLUGINS": REPOSITORY / "tests" / "blocks_plugin.py",
    "MODEL.BACKBONE": {"NAME": "tiny_stages", "WEIGHTS": ""},
}
SMALL_CLASSIFIER = {
    "PLUGINS": REPOSITORY / "tests" / "toy_plugin.py",
    "MODEL.NAME": "toy_net",
    "SOLVER.BACKBONE_MULTIPLIER": 1,
}


def follow(page, small_model):
    """Returns what each command printed."""
    overrides = [word for pair in (SHORT | SMALL_IMAGES | small_model).items() for word in pair]
    printed = []
    for language, code in code_blocks(f"walkthroughs/{page}.md"):
        if language != "sh":
            file = Path(code.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert program == "visionrig"
            trains = arguments[0] in ("train", "sweep") and "--eval-only" not in arguments
            result = visionrig(*arguments, *(overrides if trains else ()))
            assert result.returncode == 0, result.stdout
            printed.append(result.stdout)
    return printed


def test_fine_tuning_leads_to_a_report_and_predictions():
    write_blocks(DATA)
    write_photos()
    follow("fine_tune", {"MODEL.BACKBONE.WEIGHTS": ""})
    assert Path("checked/samples.png").exists()
    assert {"bbox/AP-red", "bbox/AP-green", "bbox/AP-blue"} <= results("output/mine").keys()
    assert "green" in Path("report.html").read_text(encoding="utf-8")
    photos = len(list(Path("photos").rglob("*.jpg")))
    assert len(json.loads(Path("found/predictions.json").read_text())) == photos
    assert len(json.loads(Path("found/annotations.json").read_text())["images"]) == photos
    assert sum(file.is_file() for file in Path("found/pictures").rglob("*")) == photos


def test_a_changed_detector_differs_from_its_baseline_in_that_loss_alone():
    write_blocks(DATA)
    *_, report, _ = follow("change_a_detector", SMALL_BACKBONE | {"TEST.DETECTIONS_PER_IMAGE": 1000})
    baseline, poly = (metrics(f"output/{run}")[0] for run in ("baseline", "poly"))
    assert poly["loss_box_reg"] == baseline["loss_box_reg"]
    # An untrained head gives each of its four outputs a quarter, and the page's epsilon is 2.
    assert poly["loss_classifier"] - baseline["loss_classifier"] == pytest.approx(2 * 3 / 4, abs=0.2)
    assert "cannot tell" in report
    plain, soft = (Path(folder, "detections_bbox.json").read_text() for folder in ("output/poly", "output/poly/eval"))
    assert soft != plain


def test_an_ablation_leads_to_a_table_of_three_seeds_a_setting():
    write_photos(DATA)
    follow("ablation", SMALL_CLASSIFIER)
    summary = json.loads(Path("output/ablation/summary.json").read_text())
    assert [len(setting["runs"]) for setting in summary] == [3, 3]
    plain, mixed = (final_weights(Path("output/ablation", setting["runs"][0])) for setting in summary)
    assert any(not plain[name].equal(mixed[name]) for name in plain)
    assert "mixup" in Path("table.tex").read_text(encoding="utf-8")
    assert len(list(csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines()))) == 2
