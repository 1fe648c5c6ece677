import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from framework import Predictor, train
from framework.cli import main
from framework.registry import built_in
from framework.resolve import resolve_config
from framework.tasks import drawing
from tests.oriented.bars import PLUGIN, SCENES, bars, corners, draw, iou, write_bars
from tests.oriented.test_oriented_data import ground_truth
from tests.runs import BLOCKS, REPOSITORY, TOY, config, final_weights, losses, results, sabotage, train_net
from tests.warm_start import warm_python

WEIGHTS = "run/model_final.pth"
PLUGINS = [BLOCKS.with_name("blocks_plugin.py"), PLUGIN]
AUGMENTED = ("INPUT.TRAIN_TRANSFORMS", ["resize_short_side", "flip", "rotate", "mosaic"])
UNSURE = ("MODEL.ARGS", {"score_threshold": 0.01, "candidates": 40}, "TEST.DETECTIONS_PER_IMAGE", 10)
LARGE = (400, 300)
# Long bars side by side, whose upright boxes nearly coincide, and one that no tile holds.
HARBOUR = [
    *(("red", 100 + 14 * number, 110 - 14 * number, 110, 12, 45) for number in range(3)),
    ("green", 215, 235, 260, 24, -12),
    ("blue", 300, 100, 40, 40, 25),
]


def finder(*overrides):
    return bars("SOLVER.MAX_ITER", 1, *overrides, model="bar_finder")


def predict(*options, weights=WEIGHTS, source="bars/images"):
    assert main(["predict", "--weights", weights, "--input", source, "--output", "found", *options]) == 0
    return [each["predictions"] for each in json.loads(Path("found/predictions.json").read_text())]


def assert_finds(records, scene, least=0.88):
    records = [each for each in records if each["score"] > 0.5]
    assert sorted(each["label"] for each in records) == sorted(name for name, *_ in scene)
    for name, *box in scene:
        assert max(iou(each["corners"], corners(*box)) for each in records if each["label"] == name) > least
    for each in records:
        np.testing.assert_allclose(each["box"], [*np.min(each["corners"], 0), *np.max(each["corners"], 0)], atol=0.01)


def test_a_tiny_model_learns_the_angles_of_bars_and_of_squares():
    write_bars(scenes=SCENES[:1])
    fixed = {"TRAIN_TRANSFORMS": [], "TEST_TRANSFORMS": []}
    solver = {"MAX_ITER": 100, "BASE_LR": 0.02, "LR_SCHEDULER": "cosine", "IMS_PER_BATCH": 1}
    scores = train(bars("INPUT", fixed, "SOLVER", solver, "LOG_INTERVAL", 50, "MODEL.ARGS.strides", [8, 16]))
    assert scores["obb/AP75"] == 100
    assert Predictor(WEIGHTS).threshold == scores["obb/threshold"]


def test_a_resumed_run_is_the_same_bit_for_bit():
    write_bars()
    plugins = "PLUGINS", [*map(str, PLUGINS), str(TOY.with_name("toy_plugin.py"))]
    settings = *AUGMENTED, *UNSURE, *plugins, "SOLVER.CHECKPOINT_PERIOD", 2
    train(bars(*settings, "OUTPUT_DIR", "whole"))
    with pytest.raises(ZeroDivisionError):
        train(bars(*settings, *sabotage("raise", 4, marker="failed")))
    train(bars(*settings, *sabotage("raise", 4, marker="failed")))
    assert "Resuming at step 2" in Path("run/log.txt").read_text()
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), atol=0, rtol=0)
    assert (losses("run"), results("run")) == (losses("whole"), results("whole"))
    assert Path("run/detections_obb.json").read_text() == Path("whole/detections_obb.json").read_text() != "[]\n"


def test_static_shapes_give_the_same_losses():
    write_bars()
    for name, is_static in (("dropped", False), ("padded", True)):
        sizes = "INPUT", {"TRAIN_TRANSFORMS": ["resize", "rotate"], "SIZE": [96, 128]}
        train(bars(*sizes, "MODEL.STATIC_SHAPES", is_static, "OUTPUT_DIR", name, "DATASETS.TEST", []))
    assert losses("padded") == pytest.approx(losses("dropped"), rel=1e-4)


def test_predictions_are_mapped_back_scored_and_drawn_as_turned_boxes():
    write_bars()
    assert train(finder("INPUT.MIN_SIZE_TEST", 300))["obb/AP75"] == 100
    for records, scene in zip(predict(), SCENES, strict=True):
        assert_finds(records, scene)
    Image.new("RGB", (160, 120)).save("black.png")
    record = {"label": "red", "corners": corners(80, 70, 80, 30, 30).tolist(), "box": [38, 37, 122, 103]}
    drawn = np.asarray(Predictor(WEIGHTS)._task.draw(Image.open("black.png"), [record], 1, 0)).any(2)
    middles = (np.add(record["corners"], np.roll(record["corners"], 1, 0)) / 2).astype(int)
    assert drawn[middles[:, 1], middles[:, 0]].all()
    assert not drawn[100:106, 35:41].any()  # the upright box's corner


@pytest.mark.parametrize("name", ["yolo", "coco", "label-studio"])
def test_predictions_are_read_back_as_the_same_turned_boxes(name):
    write_bars(scenes=[*SCENES, [("red", 8, 60, 50, 30, 35), ("green", 100, 70, 40, 20, 0)]])
    train(finder())
    found = predict("--format", name)
    assert min(x for x, _ in found[-1][1]["corners"] + found[-1][0]["corners"]) < -1
    dataset, truths = ground_truth(bars("DATASETS.ROOT", "found"))
    for records, truth in zip(found, truths, strict=True):
        assert [dataset.classes[label] for label in truth["labels"]] == [each["label"] for each in records]
        assert all(iou(each["corners"], read) > 0.999 for each, read in zip(records, truth["corners"], strict=True))


@pytest.mark.parametrize("scale", [1, 1.5])
def test_a_model_that_was_trained_on_tiles_finds_whole_boxes_in_a_large_image(scale):
    write_bars(scenes=[HARBOUR], size=LARGE)
    tiles = {"TRAIN_TRANSFORMS": ["rescale", "crop_around_objects"], "TEST_TRANSFORMS": ["rescale"]}
    scores = train(finder("INPUT", tiles | {"SIZE": [128], "SCALE": scale}))
    assert (scores["obb/AP75"], scores["obb/precision"]) == (100, 100)
    assert_finds(predict()[0], HARBOUR, 0.8)


def test_the_report_draws_the_worst_images_objects_by_their_corners():
    write_bars(scenes=SCENES[:1])
    train(finder())
    assert main(["report", "run", "--output", "report.html"]) == 0
    drawn = re.findall(r'<polygon points="([^"]*)"', Path("report.html").read_text("utf-8"))
    polygons = [[point.split(",") for point in each.split()] for each in drawn]
    assert all(max(iou(each, corners(*box)) for each in polygons) > 0.98 for _, *box in SCENES[0])


def test_check_data_draws_the_corners_and_warns_of_upright_boxes_only_without_the_recipe(monkeypatch, capsys):
    write_bars("dota", SCENES[:1])
    drawn = []
    monkeypatch.setattr(drawing, "_draw_objects", lambda image, records, *_: drawn.extend(records))
    Path("a.yaml").write_text(
        "{_BASE_: oriented_fcos_r18_small, INPUT: {TRAIN_TRANSFORMS: []}, DATASETS: {HOLDOUT: 0}}"
    )
    for options in ((), ("--config", "a.yaml")):
        drawn.clear()
        assert main(["check-data", "--data", "bars", "--output", "seen", *options]) == 0
        assert ("upright extents" in capsys.readouterr().out) == (not options)
        assert all(max(iou(each["corners"], corners(*box)) for each in drawn) > 0.999 for _, *box in SCENES[0])


@pytest.mark.cuda
def test_a_run_on_a_gpu_trains_and_is_scored_in_tiles_and_mirrored():
    write_bars()
    tiles = {"TRAIN_TRANSFORMS": ["rescale", "crop_around_objects", "rotate"], "TEST_TRANSFORMS": ["rescale"]}
    views = "TEST.AUG", {"ENABLED": True, "FLIP": True}
    train(bars(*UNSURE, *views, "MODEL.DEVICE", "cuda", "INPUT", tiles | {"SIZE": [96]}, "SOLVER.MAX_ITER", 2))
    assert np.isfinite(list(losses("run").values())).all()
    assert json.loads(Path("run/detections_obb.json").read_text())


def test_the_example_in_the_docs_names_real_components():
    (code,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs" / "oriented.md").read_text("utf-8"), re.S)
    Path("a.yaml").write_text(code)
    assert resolve_config(config("a.yaml")).INPUT.TRAIN_TRANSFORMS[-1].ARGS.degrees == 15


def test_tiles_that_the_user_asks_for_give_whole_boxes():
    write_bars()
    train(finder())
    assert_finds(Predictor(WEIGHTS, tile=120)(draw(HARBOUR, LARGE)), HARBOUR, 0.8)


def test_test_time_augmentation_mirrors_boxes_back_and_keeps_close_neighbours_apart():
    write_bars(scenes=[HARBOUR], size=LARGE)
    views = "TEST.AUG", {"ENABLED": True, "MIN_SIZES": [300, 400], "FLIP": True}
    assert train(finder(*views))["obb/AP75"] == 100
    (records,) = predict()
    assert [each["score"] for each in records] == pytest.approx([0.9] * len(HARBOUR))
    for _, *box in HARBOUR:
        assert max(iou(each["corners"], corners(*box)) for each in records) > 0.88


@pytest.mark.parametrize("batch", [(), ("--batch", "2")])
def test_an_exported_file_has_the_candidates_before_nms_and_predicts_as_its_weights_do(batch):
    write_bars()
    train(bars(*UNSURE))
    assert main(["export", "--weights", WEIGHTS, "--output", "a.onnx", "--input", "bars/images/0.png", *batch]) == 0
    session, pixels = onnxruntime.InferenceSession("a.onnx"), np.asarray(draw(SCENES[0]), np.float32).transpose(2, 0, 1)
    values = session.run(None, {session.get_inputs()[0].name: np.stack([pixels] * (2 if batch else 1))})
    outputs = {each.name: own[0] if batch else own for each, own in zip(session.get_outputs(), values, strict=True)}
    assert outputs["corners"].shape == (40, 4, 2)
    assert (np.diff(outputs["scores"]) <= 0).all()
    assert max(iou(outputs["corners"][0], each) for each in outputs["corners"][1:]) > 0.4
    exported, expected = (Predictor(each, threshold=0.9)("bars/images/0.png") for each in ("a.onnx", WEIGHTS))
    assert len(exported) > 2
    for ours, theirs in zip(exported[:3], expected, strict=False):
        assert (ours["label"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-4))
        np.testing.assert_allclose(ours["corners"], theirs["corners"], atol=0.05)


@pytest.mark.slow
def test_a_copy_of_the_folder_is_a_plugin_that_trains_bit_for_bit():
    write_bars()
    shutil.copytree(REPOSITORY / "framework" / "oriented", "my_oriented", ignore=shutil.ignore_patterns("__pycache__"))
    for file in Path("my_oriented").glob("*.py"):
        text = re.sub(r'"(oriented\w*|phases|phase_distance|rotate)"', r'"my_\1"', file.read_text())
        file.write_text(text.replace("ORIENTED_", "MY_ORIENTED_").replace("make_oriented_", "make_my_oriented_"))
    tables = [table for name, table in vars(built_in).items() if name.isupper()]
    modules = ["keys", *(each.rpartition(".")[2] for table in tables for each in table if ".oriented." in each)]
    Path("my_oriented/__init__.py").write_text(f"from . import {', '.join(modules)}\n")

    def arguments(prefix, *plugins):
        return (
            *("--config", BLOCKS, "--data", "bars", "OUTPUT_DIR", f"{prefix}run", *UNSURE),
            *("PLUGINS", [str(PLUGINS[0]), *plugins], "MODEL.NAME", f"{prefix}oriented_fcos"),
            *("INPUT.TRAIN_TRANSFORMS", ["resize_short_side", f"{prefix}rotate"], "DATASETS.HOLDOUT", 0),
        )

    train_net(*arguments(""))
    program = (
        "import sys; from framework.cli import main; assert main(['train', *sys.argv[1:]]) == 0; print(*sys.modules)"
    )
    copied = warm_python("-c", program, *arguments("my_", "my_oriented"))
    assert copied.returncode == 0, copied.stdout
    assert set(re.findall(r"framework\.oriented\.(\w+)", copied.stdout.splitlines()[-1])) <= {"keys"}
    torch.testing.assert_close(final_weights("my_run"), final_weights("run"), atol=0, rtol=0)
    assert (losses("my_run"), results("my_run")) == (losses("run"), results("run"))
