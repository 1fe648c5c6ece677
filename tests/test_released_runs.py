"""Runs that the release has written resume, evaluate and predict here."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.reliability.kills import differences
from framework import Predictor, train
from tests import input_cases
from tests.block_files import write_blocks
from tests.digits import command, write_digits
from tests.releases import check_out, run_release
from tests.runs import (
    NOISY,
    REPOSITORY,
    config,
    final_weights,
    metrics,
    results,
    sabotage,
    standard_results,
    train_net,
)
from tests.warm_start import warm_python

pytestmark = [pytest.mark.slow, pytest.mark.git]

# Each run is written whole, and for half its length.
WRITE_RUNS = """
import json, sys
from framework.cli import main

for folder, steps in (("half", 4), ("whole", 8)):
    assert main(["train", *json.loads(sys.argv[1]), "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", str(steps)]) == 0
files = ["--input", sys.argv[2], "--plugins", sys.argv[3], "--output", "predicted"]
assert main(["predict", "--weights", "whole/model_final.pth", *files]) == 0
"""
PLUGIN = """
from framework import EVALUATORS

@EVALUATORS.register("misses")
class Misses:
    count = 0
    def process(self, predictions, targets):
        self.count += int((predictions.argmax(1) != targets).sum())
    def compute(self):
        return {"error_count": self.count}
"""


@pytest.fixture(scope="module")
def release():
    return check_out("514102f")


@pytest.mark.parametrize("kind", ["classifier", "detector", "sharded"])
def test_a_released_run_resumes_evaluates_and_predicts(release, kind):
    write_digits()
    for file in list(Path("digits").rglob("*.png")):  # the release puts such copies on both sides
        shutil.copy(file, file.with_stem(f"copy_{file.stem}"))
    write_blocks(Path("blocks"))
    Path("misses.py").write_text(PLUGIN)
    common = ("MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "SOLVER.PRECISION", "fp32", "TEST.EVAL_PERIOD", 4)
    digits = ("--config", "mnist_cnn", "--data", "digits", "SOLVER.IMS_PER_BATCH", 12)
    tests = REPOSITORY / "tests"
    words, image, plugin = {
        "classifier": (
            (*digits, "SEED", 3, "PLUGINS", "misses.py", "TEST.EVALUATORS", "[misses, accuracy]"),
            "digits/a/0_0.png",
            "misses.py",
        ),
        "detector": (
            ("--config", tests / "blocks.yaml", "HOOKS", "moving_average", "MODEL.ARGS.score_threshold", 0.01),
            "blocks/val/0.png",
            tests / "blocks_plugin.py",
        ),
        "sharded": (
            (*digits, "--num-procs", 2, "DISTRIBUTED.STRATEGY", "fsdp"),
            "digits/a/0_0.png",
            tests / "blocks_plugin.py",
        ),
    }[kind]
    words = [str(word) for word in (*words, *common)]
    run_release(release, WRITE_RUNS, json.dumps(words), image, plugin)
    assert torch.load("whole/model_final.pth")["format"] == 1

    before = Path("whole/model_final.pth").read_bytes()
    assert "is finished" in train_net(*words, "OUTPUT_DIR", "whole", "SOLVER.MAX_ITER", 8)
    assert Path("whole/model_final.pth").read_bytes() == before
    train_net("--config", "whole/config.yaml", "--eval-only")
    assert standard_results("whole/eval") == pytest.approx(results("whole"), abs=1e-4)
    if kind != "detector":
        train_net("--config", "whole/config.yaml", "--eval-only", "--data", shutil.copytree("digits", "other_name"))
        assert results("whole/eval") == pytest.approx(results("whole"), abs=1e-4)
    (expected,) = json.loads(Path("predicted/predictions.json").read_text())
    found = Predictor("whole/model_final.pth", plugin)(image)
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in expected["predictions"]])
    assert command("report", "half", "whole", "--output", "report.html") == 0

    refusal = train_net(*words, "OUTPUT_DIR", "half", "SOLVER.BASE_LR", 0.5, status=2)
    assert f"--config {Path.cwd()}/half/config.yaml" in refusal
    # In two parts, so that the second resumes from what this version has made of the run.
    assert "saved by an earlier Visionrig" in train_net(*words, "OUTPUT_DIR", "half", "SOLVER.MAX_ITER", 6)
    train_net(*words, "OUTPUT_DIR", "half", "SOLVER.MAX_ITER", 8)
    torch.testing.assert_close(final_weights("half"), final_weights("whole"), rtol=0, atol=0)
    assert standard_results("half") == results("whole")
    assert torch.load("half/model_step_00000004.pth")["format"] == 1
    assert ("min" if kind == "classifier" else None) == config("half/config.yaml").TEST.BEST_MODE
    train_net("--config", "half/config.yaml", "--eval-only")
    # New weights know which of the held-out digits have a copy that was trained on, and leave those out.
    assert (standard_results("half/eval") == pytest.approx(results("whole"), abs=1e-4)) == (kind == "detector")


WRITE_DETECTORS = """
import json, sys
from framework.cli import main

for family, words in json.loads(sys.argv[1]).items():
    assert main(["train", *words, "OUTPUT_DIR", family, "SOLVER.MAX_ITER", "2"]) == 0
    files = ["--input", "blocks/val/0.png", "--plugins", sys.argv[2], "--output", f"{family}_found", "--no-pictures"]
    assert main(["predict", "--weights", f"{family}/model_final.pth", *files]) == 0
"""


def test_released_retinanets_and_rcnns_predict_as_they_did_and_resume_with_a_word_on_the_change(release):
    write_blocks(Path("blocks"), (("train", 4), ("val", 1)))
    plugin, common = REPOSITORY / "tests" / "blocks_plugin.py", ["MODEL.ARGS.score_threshold", "0.005"]
    common += ["--config", str(REPOSITORY / "tests" / "blocks.yaml"), "TEST.DETECTIONS_PER_IMAGE", "9"]
    runs = {
        "retinanet": [*common, "MODEL.NAME", "retinanet"],
        "mask_rcnn": [*common, "MODEL.NAME", "mask_rcnn", "MODEL.KEYPOINT_ON", "true", "MODEL.ARGS.proposals", "[9,9]"],
    }
    run_release(release, WRITE_DETECTORS, json.dumps(runs), plugin)
    for family, fix in (("retinanet", "the batch's count"), ("mask_rcnn", "other random numbers")):
        (expected,) = json.loads(Path(f"{family}_found/predictions.json").read_text())
        found = Predictor(f"{family}/model_final.pth", plugin)("blocks/val/0.png")
        assert len(found) == len(expected["predictions"]) == 9
        for own, other in zip(found, expected["predictions"], strict=True):
            assert (own["label"], own.get("mask")) == (other["label"], other.get("mask"))
            for key in other.keys() & {"score", "box", "keypoints"}:
                torch.testing.assert_close(torch.tensor(own[key]), torch.tensor(other[key]), atol=2e-3, rtol=0)
        train(config(f"{family}/config.yaml", "SOLVER.MAX_ITER", 3))
        assert fix in Path(family, "log.txt").read_text()


def write_with_release(release, words, image):
    plugin = REPOSITORY / "tests" / "blocks_plugin.py"
    words = [*map(str, words), "MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", "0", "SOLVER.IMS_PER_BATCH", "4"]
    words += ["INPUT", "{SIZE: [28], TRAIN_TRANSFORMS: [resize], TEST_TRANSFORMS: [resize]}"]
    run_release(release, WRITE_RUNS, json.dumps(words), image, plugin)
    return words


def test_released_weights_keep_their_handling_of_16_bits_and_of_transparency(release):
    input_cases.narrow_16_bit(Path("d"))
    input_cases.transparent_drawings(Path("d"))
    words = write_with_release(release, ["--config", "mnist_cnn", "--data", "d"], "d/val")
    predictor = Predictor("whole/model_final.pth")
    for expected in json.loads(Path("predicted/predictions.json").read_text()):
        scores = [each["score"] for each in predictor(Path("d/val", expected["file"]))]
        assert scores == pytest.approx([each["score"] for each in expected["predictions"]], abs=1e-5)
    for steps in (6, 8):
        train_net(*words, "OUTPUT_DIR", "half", "SOLVER.MAX_ITER", steps)
    torch.testing.assert_close(final_weights("half"), final_weights("whole"), rtol=0, atol=0)


def test_a_released_run_whose_labels_now_read_differently_is_refused_with_the_repair(release):
    input_cases.split_in_a_list(Path("d"))
    words = write_with_release(release, ["--config", "mnist_cnn", "--data", "d"], "d/images")
    refusal = train_net(*words, "OUTPUT_DIR", "half", "SOLVER.MAX_ITER", 8, status=2)
    assert "train_test_split.txt puts 4 of the 8 images into the split `train`" in refusal


NAMESAKE = """
from framework import HOOKS, Hook

@HOOKS.register("own_logger")
class Logger(Hook):
    priority, steps = 101, 0
    def after_train_iter(self, runner):
        self.steps += 1
        runner.add_scalar("own_steps", self.steps)
    def state_dict(self):
        return {"steps": self.steps}
    def load_state_dict(self, state):
        self.steps = state["steps"]
"""


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_of_each_format_keeps_its_average_and_its_unlogged_losses(version):
    commit = re.search(rf"^\| {version} \| (\w+) ", (REPOSITORY / "CHANGELOG.md").read_text(), re.M)[1]
    earlier = check_out(commit)
    Path("namesake.py").write_text(NAMESAKE)
    stop = sabotage("terminate", step=8, marker="sent")[1]
    hooks = json.dumps(["moving_average", {"NAME": "logger", "PRIORITY": "LOW"}, "own_logger", stop])
    words = ("--config", earlier / "tests" / "toy.yaml", *NOISY, "PLUGINS", "namesake.py", "HOOKS", hooks)
    stopped = warm_python("-m", "framework", "train", *words, env={"PYTHONPATH": str(earlier)})
    assert stopped.returncode == 143, stopped.stdout
    saved = torch.load("output/toy/checkpoints/step_00000008.pth")
    assert (saved["format"], len(saved["training"]["hooks"]["Logger"]["state"]["losses"])) == (version, 2)

    assert "starts afresh" not in train_net(*words)
    train_net(*words, "OUTPUT_DIR", "undisturbed")
    assert differences(Path("output/toy"), Path("undisturbed")) == []
    assert metrics()[-1]["own_steps"] == 20
