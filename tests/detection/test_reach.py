"""`check-data --config` and a run's start count the objects that the model cannot reach."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import MODELS, TRANSFORMS, train
from framework.cli import main
from framework.detection import MATCHERS, Detection, Detector
from framework.modeling import reach
from tests.dataset_files import write_coco
from tests.runs import BLOCKS, config, final_weights

CLASSES = ["car", "ball", "wire"]
# In images of 256 x 256, which the config halves. FCOS's positions are then every 16 of these pixels.
LARGE, SPECK, LINE = ("car", 20, 20, 100, 100), ("ball", 131, 131, 139, 141), ("wire", 40, 194, 200, 204)


def write_data(*objects, images=4):
    write_coco("d/train/a.json", "d/train", [(f"{n}", 256, 256, list(objects)) for n in range(images)], CLASSES)


def write_config(**sections):
    settings = {"_BASE_": str(BLOCKS), "INPUT": {"MIN_SIZE_TRAIN": [128], "TRAIN_TRANSFORMS": ["resize_short_side"]}}
    settings |= {"DATASETS": {"ROOT": "d", "TEST": [], "HOLDOUT": 0}, "OUTPUT_DIR": "out", "SOLVER": {"MAX_ITER": 2}}
    Path("c.yaml").write_text(
        json.dumps(settings | {key: settings.get(key, {}) | own for key, own in sections.items()})
    )
    return "c.yaml"


@pytest.fixture
def counts(capsys):
    def check(**sections):
        assert main(["check-data", "--data", "d", "--json", "--config", write_config(**sections)]) == 0
        return [
            text
            for text in json.loads(capsys.readouterr().out)["repairs"]
            if "(Counted" in text or "not counted" in text
        ]

    return check


def test_check_data_counts_small_and_unmatched_objects_and_its_advice_mends_them(counts):
    write_data(LARGE, SPECK, LINE)
    small, unmatched = counts()
    assert re.match(r"4 of 12 objects are too small .* 4 x 5 px\. .*INPUT\.MIN_SIZE_.* all 4 training images", small)
    assert re.match(r"8 of 12 objects get no anchor.*FCOS_MATCHER.ARGS.every_object true", unmatched)
    mended = {"FCOS_MATCHER": {"ARGS": {"every_object": True}}}
    assert counts(MODEL=mended) == [small]
    assert counts(MODEL=mended, INPUT={"MIN_SIZE_TRAIN": [256]}) == []


@pytest.mark.parametrize(("name", "part"), [("faster_rcnn", "RPN"), ("retinanet", "RETINANET")])
def test_an_object_whose_anchors_all_go_to_a_neighbour_is_counted(counts, name, part):
    write_data(("car", 64, 64, 128, 128), ("ball", 80, 80, 100, 100))
    (found,) = counts(MODEL={"NAME": name})
    assert re.match(rf"4 of 8 objects get no anchor.*MODEL.{part}_MATCHER.ARGS.every_object true", found)
    assert counts(MODEL={"NAME": name, f"{part}_MATCHER": {"ARGS": {"every_object": True}}}) == []


def test_a_plugins_matcher_is_asked_with_the_anchors_of_a_real_step(counts):
    seen = []

    @MATCHERS.register("cars_only")
    def cars_only(boxes, objects, level_sizes, context):
        seen.append((boxes[0], level_sizes, context.predicted_scores.shape[1:]))
        return (context.labels == 0).long().argmax(1, keepdim=True).expand(boxes.shape[:2])

    write_data(("wire", 0, 0, 90, 90), LARGE, (*LARGE[:3], 60, 60), images=5)
    sections = {"MODEL": {"FCOS_MATCHER": "cars_only"}, "INPUT": {"MIN_SIZE_TRAIN": [150]}}
    (found,) = counts(**sections)
    assert re.match(r"10 of 15 objects get no anchor.*choose another matcher", found)
    train(config(write_config(**sections)))
    torch.testing.assert_close(seen[0], seen[-1])


def test_objects_beyond_the_queries_are_counted(counts):
    @MODELS.register("two_queries", task="detection")
    class TwoQueries(nn.Module):
        num_queries = 2

    write_data(*(("car", 40 * n, 0, 40 * n + 30, 30) for n in range(5)))
    (found,) = counts(MODEL={"NAME": "two_queries"})
    assert re.match(r"12 of 20 objects cannot be targets, since the model has 2 queries", found)


def test_tiles_are_counted_at_their_scale(counts):
    write_data(("ball", 100, 100, 120, 120), images=1)
    tiles = {"TRAIN_TRANSFORMS": ["rescale", {"NAME": "crop_around_objects", "ARGS": {"background": 0, "jitter": 1}}]}
    assert counts(INPUT=tiles | {"SIZE": [64, 64], "SCALE": 1}) == []
    small, *_ = counts(INPUT=tiles | {"SIZE": [32, 32], "SCALE": 0.25})
    assert re.match(r"4 of 4 objects .* 5 x 5 px\. .*INPUT\.SCALE\. .*4 samples from all 1 training", small)


def test_a_new_run_warns_of_a_sample_and_learns_the_same_without_the_count(monkeypatch):
    loaded = []
    TRANSFORMS.register("noted")(lambda sample: loaded.append(torch.rand(())) or sample)
    write_data(LARGE, SPECK, images=30)
    file = write_config(INPUT={"TRAIN_TRANSFORMS": ["noted", "resize_short_side", "flip"]})
    train(config(file))
    assert re.search(r"WARNING 4 of 8 objects are too small.* a random 4 of the 30 ", Path("out/log.txt").read_text())
    with_count = len(loaded)
    train(config(file, "OUTPUT_DIR", "short", "SOLVER.MAX_ITER", 1))
    train(config(file, "OUTPUT_DIR", "short"))
    assert Path("short/log.txt").read_text().count("too small") == 1

    loaded.clear()
    monkeypatch.delattr(Detection, "describe_unreachable")
    train(config(file, "OUTPUT_DIR", "plain"))
    assert len(loaded) == with_count - 4
    for other in ("plain", "short"):
        torch.testing.assert_close(final_weights("out"), final_weights(other), rtol=0, atol=0)


@pytest.mark.parametrize(("images", "level"), [(4, "INFO"), (5, "WARNING")])
def test_a_few_objects_are_no_warning_unless_they_are_most_of_a_class(images, level):
    write_data(SPECK, *(("car", n, 0, n + 40, 40) for n in range(24)), images=images)
    train(config(write_config(SOLVER={"MAX_ITER": 1, "IMS_PER_BATCH": images})))
    (line,) = re.findall(r".*too small.*", Path("out/log.txt").read_text())
    assert f"{level} {images} of {25 * images} objects" in line
    assert ("5 of the 5 of the class 'ball'" in line) == (level == "WARNING")


def test_large_images_give_fewer_samples(counts, monkeypatch):
    monkeypatch.setattr(reach, "_PIXELS", 300)  # 500 times that is between two and three images
    write_data(SPECK, images=9)
    assert "a random 3 of the 9 training images" in counts()[0]


def test_a_part_that_fails_outside_a_step_does_not_end_the_run(monkeypatch):
    usual = Detector.ground_truth
    monkeypatch.setattr(Detector, "ground_truth", lambda *given: usual(*given) if torch.is_grad_enabled() else 1 / 0)
    write_data(LARGE)
    train(config(write_config()))
    assert "were not counted. ZeroDivisionError" in Path("out/log.txt").read_text()
