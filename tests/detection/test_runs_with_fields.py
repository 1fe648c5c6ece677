"""A model that predicts fields: resuming, fine-tuning, predicting and exporting."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from torchvision.ops import masks_to_boxes

from framework import MODELS, ImageBatch, ObjectField, Predictor, Vocabulary, build_model, train
from framework.cli import main
from framework.data.datasets.build import build_training_set
from framework.exported.onnx_file import read_onnx
from framework.tasks.build import build_task
from tests.block_files import edit_blocks
from tests.runs import BLOCKS, REPOSITORY, config, final_weights, losses, results, sabotage

PLUGIN = REPOSITORY / "projects" / "attributes" / "attributes.py"
PLUGINS = [str(PLUGIN), *(str(BLOCKS.with_name(name)) for name in ("blocks_plugin.py", "toy_plugin.py"))]
ARGS = {"proposals": [30, 30], "anchor_scale": 3, "strides": [8, 16], "regions_per_image": 16, "score_threshold": 0.0}
KEYS = [
    *("PLUGINS", PLUGINS, "DATASETS.OBJECT_FIELDS", ["paint", "is_wide", "width"], "TEST.DETECTIONS_PER_IMAGE", 10),
    *("MODEL", {"NAME": "faster_rcnn", "ARGS": ARGS, "ROI_BRANCHES": [{"NAME": "attributes", "ARGS": {"width": 16}}]}),
    *("TEST.EVALUATORS", ["coco", {"NAME": "attributes", "ARGS": {"iou": 0.1}}], "OUTPUT_DIR", "run"),
]
HEAD = "roi_heads.branches.0.heads.of_paint.weight"


def paint(names):
    def mark(document):
        for record in document["annotations"]:
            width = record["bbox"][2]
            record["attributes"] = {"paint": names[record["category_id"] % 3], "is_wide": width > 50, "width": width}
        del document["annotations"][0]["attributes"]

    for split in ("train", "val"):
        edit_blocks(split, mark)


@pytest.fixture
def painted(blocks):
    paint(["matt", "", "żółty"])
    return lambda *overrides: blocks(*KEYS, *overrides)


def predict(weights, *more):
    words = ["--weights", weights, "--input", "blocks/val/1.png", "--output", "found", "--plugins", *PLUGINS]
    shutil.rmtree("found", ignore_errors=True)
    assert main(["predict", *words, *more]) == 0
    return json.loads(Path("found/predictions.json").read_bytes())[0]["predictions"]


@pytest.mark.parametrize("is_static", [False, True])
def test_a_run_resumes_bit_for_bit(painted, is_static):
    keys = ("INPUT.TRAIN_TRANSFORMS", ["resize_short_side", "flip", "mosaic"], "MODEL.STATIC_SHAPES", is_static)
    train(painted(*keys, "OUTPUT_DIR", "whole"))
    cfg = painted(*keys, "SOLVER.CHECKPOINT_PERIOD", 2, *sabotage("raise", 4, marker="crashed"))
    with pytest.raises(ZeroDivisionError):
        train(cfg)
    train(cfg)
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=0)
    assert (losses("run"), results("run")) == (losses("whole"), results("whole"))
    assert all(map(math.isfinite, losses("run").values()))
    assert results("run")["paint/found"] > 0


def test_the_weights_alone_name_the_predicted_values_also_in_tiles(painted):
    train(painted("SOLVER.MAX_ITER", 1))
    shutil.rmtree("blocks/annotations")
    stored = torch.load("run/model_final.pth", weights_only=True)
    for name, favourite in (("paint", 1), ("is_wide", 0), ("width", 0)):
        stored["model"][HEAD.replace("paint", name)].zero_()
        bias = stored["model"][HEAD.replace("paint.weight", f"{name}.bias")].zero_()
        bias[favourite] = math.log(3)
    torch.save(stored, "rigged.pth")
    expected = {"paint": "żółty", "paint_score": 0.75, "is_wide": False, "is_wide_score": 0.75, "width": 2}
    in_python = Predictor("rigged.pth", PLUGINS)("blocks/val/1.png")
    for records in (predict("rigged.pth"), predict("rigged.pth", "--tile", "64"), in_python):
        assert records
        for record in records:
            assert list(record) == ["label", "score", "box", *expected]
            assert {name: record[name] for name in expected} == pytest.approx(expected)
            assert record["is_wide"] is False

    predict("rigged.pth", "--format", "coco", "--threshold", "0")
    read_back = build_training_set(painted("DATASETS", {"ROOT": "found", "TEST": []}))
    assert read_back.vocabulary.object_fields["paint"].values == ("żółty",)
    assert set(read_back[0][1]["is_wide"].tolist()) == {0}


@MODELS.register("finds_paint", task="detection")
class FindsPaint(torch.nn.Linear):
    """Finds the block in each channel. Its paint is that of its class, and its `width` is 10 times its label."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, images, targets=None):
        if self.training:
            return {"loss": self.weight.sum()}
        found = []
        for image in images.tensors:
            labels = (image > 0).flatten(1).any(1).nonzero()[:, 0]
            boxes = masks_to_boxes(image[labels] > 0) + torch.tensor([0, 0, 1, 1])
            fields = {"paint": torch.tensor([2, 0, 1])[labels], "width": 10.0 * labels}
            found.append({"boxes": boxes, "labels": labels, "scores": 0.9 - labels / 10, **fields})
        return found


def test_each_detection_keeps_its_own_fields_where_evaluation_merges_tiles(blocks):
    def mark(document):
        for record in document["annotations"]:
            label = [2, 5, 9].index(record["category_id"])
            record |= {"paint": ["red", "blue", "green"][label], "width": 10 * label}

    for split in ("train", "val"):
        edit_blocks(split, mark)
    keys = ["PLUGINS", PLUGINS, "MODEL.NAME", "finds_paint", "DATASETS.OBJECT_FIELDS", ["paint", "width"]]
    keys += ["TEST", {"EVALUATORS": ["attributes"], "TILE_SIZE": [32]}, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", "run"]
    train(blocks(*keys))
    scores = results("run")
    assert (scores["paint/accuracy"], scores["width/error"]) == (100, 0)
    assert scores["paint/found"] > 80


def test_a_side_that_is_predicted_in_a_mirrored_view_is_turned_back():
    fields = {"facing": ObjectField("text", ["left", "rear", "right"]), "paint": ObjectField("text", ["a", "b", "c"])}
    task, codes = build_task(config(BLOCKS), Vocabulary(["a"], [], fields)), torch.tensor([0, 1, 2, -1])
    found = {"boxes": torch.zeros(4, 4), "labels": torch.zeros(4).long(), "facing": codes, "paint": codes}
    (mirrored,) = task.mirror_outputs([found], ImageBatch(torch.zeros(1, 3, 8, 8), [(8, 8)]), torch.tensor([0]))
    assert (mirrored["facing"].tolist(), mirrored["paint"].tolist()) == ([2, 1, 0, -1], [0, 1, 2, -1])


def test_only_what_has_a_row_for_each_detection_enters_its_record():
    task = build_task(config(BLOCKS), Vocabulary(["a"], [], {"paint": ObjectField("text", ["matt", "gloss"])}))
    found = {"boxes": torch.zeros(2, 4), "labels": torch.zeros(2).long(), "scores": torch.tensor([0.25, 0.5])}
    found |= {"paint": torch.tensor([-1, 1]), "text": ["one", "two"], "depth": torch.tensor([[1, math.nan], [3, 4]])}
    found |= {"brightness": torch.tensor(1.0), "histogram": torch.zeros(3), "things": [object(), object()]}
    plain = {"label": "a", "box": [0, 0, 0, 0]}
    assert task.to_records([found], 0.5)[0] == [
        plain | {"score": 0.5, "paint": "gloss", "text": "two", "depth": [3, 4]},
        plain | {"score": 0.25, "paint": None, "text": "one", "depth": [1, None]},
    ]


def test_fine_tuning_keeps_the_row_of_each_value_under_its_name(painted):
    train(painted("SOLVER.MAX_ITER", 1))
    paint(["gloss", "", "matt"])
    trained, tuned = final_weights("run"), build_model(painted("MODEL.WEIGHTS", "run/model_final.pth")).state_dict()
    assert torch.equal(tuned[HEAD][1], trained[HEAD][0])
    assert not any(torch.equal(tuned[HEAD][0], row) for row in trained[HEAD])
    assert all(torch.equal(tuned[name], values) for name, values in trained.items() if "of_paint" not in name)


def test_any_model_may_ask_for_the_fields(painted):
    seen = []

    @MODELS.register("asks_for_fields", task="detection")
    def asks_for_fields(object_fields):
        seen.append(object_fields)
        return torch.nn.Linear(1, 1)

    build_model(config(BLOCKS, "MODEL.NAME", "asks_for_fields", "DATASETS.OBJECT_FIELDS", "paint"))
    assert seen == [{"paint": ObjectField("text", ["matt", "żółty"])}]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--batch", "2")], ids=["one image", "a batch"])
def test_an_exported_file_predicts_the_same_fields(painted, options):
    train(painted("SOLVER.MAX_ITER", 2, "INPUT", {"TEST_TRANSFORMS": ["resize"], "SIZE": [64, 64]}))
    assert (
        main(["export", "--weights", "run/model_final.pth", "--output", "a.onnx", *options, "--plugins", *PLUGINS]) == 0
    )
    assert read_onnx("a.onnx").metadata["object_fields"]["paint"] == {"kind": "text", "values": ["matt", "żółty"]}
    expected, actual = predict("run/model_final.pth"), predict("a.onnx")
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.pop("box") == pytest.approx(theirs.pop("box"), abs=0.1)
        assert ours == pytest.approx(theirs, abs=1e-3)
