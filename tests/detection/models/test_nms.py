"""Which detections remain: MODEL.NMS, and the limits that `predict` lifts."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision import ops

import framework as vr
from framework import detection as vd
from framework.cli import main
from framework.tasks.commands import Tile
from tests.detection.models.test_detector_parts import random_boxes
from tests.detection.models.test_detectors import options
from tests.runs import config

WEIGHTS = "output/blocks/model_final.pth"


def soft_nms_of_the_paper(boxes, scores, labels, decay, lowest):
    left, kept = dict(enumerate(scores.tolist())), {}
    overlaps = ops.box_iou(boxes, boxes).tolist()
    while left:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        for row in left:
            left[row] *= decay(overlaps[best][row]) if labels[row] == labels[best] else 1
    return {row: score for row, score in kept.items() if score > lowest}


@pytest.mark.parametrize("count", [0, 1, 80])
@pytest.mark.parametrize("across_classes", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "decay"),
    [
        ("nms", {}, lambda iou: iou <= 0.3),
        ("soft_nms", {"score_threshold": 0.1}, lambda iou: 1 - iou if iou > 0.3 else 1),
        ("soft_nms", {"score_threshold": 0.1, "method": "gaussian"}, lambda iou: math.exp(-(iou**2) / 0.5)),
    ],
)
def test_nms_keeps_what_the_papers_loop_does(name, arguments, decay, across_classes, count):
    torch.manual_seed(0)
    boxes, scores, labels = random_boxes(count), 0.11 + torch.rand(count) * 0.8, torch.randint(3, (count,))
    kept, lowered = vd.SUPPRESSORS.get(name)(0.3, **arguments, across_classes=across_classes)(boxes, scores, labels)
    expected = soft_nms_of_the_paper(boxes, scores, labels * (not across_classes), decay, 0.1)
    assert kept.tolist() == list(expected)
    assert lowered.tolist() == pytest.approx(list(expected.values()), abs=1e-5)


def sure_of_everything(blocks, family, classes, *keys):
    """Writes weights whose every anchor or proposal is an object of each of `classes`, at its own place."""
    vr.train(blocks(*options(family), *keys, "SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    saved = torch.load(WEIGHTS)
    biases = {
        "head.classification_head.cls_logits": [9.0 if label in classes else -9.0 for label in range(3)],
        "head.regression_head.bbox_reg": [0.4 if family == "fcos" else 0.0] * 4,
        "head.regression_head.bbox_ctrness": [9.0],
        "roi_heads.box.head.predictor.cls_score": [0.0] + [9.0 if label in classes else -9.0 for label in range(3)],
        "roi_heads.box.head.predictor.bbox_pred": [0.0],
        "rpn.head.bbox_pred": [0.0],
    }
    for layer, values in biases.items():
        if (bias := saved["model"].get(f"{layer}.bias")) is not None:
            saved["model"][f"{layer}.weight"].zero_()
            bias.copy_(torch.tensor(values).repeat(len(bias) // len(values)))
    torch.save(saved, WEIGHTS)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("fcos", {"candidates": 50}),
        ("retinanet", {"candidates": 50, "nms_threshold": 1, "aspect_ratios": [1], "anchor_scale": 0.5}),
        ("faster_rcnn", {"candidates": [60, 60], "proposals": [60, 60], "aspect_ratios": [1], "anchor_scale": 1}),
    ],
)
def test_predict_returns_all_that_reach_the_threshold(blocks, family, arguments):
    sure_of_everything(blocks, family, [1], "MODEL.ARGS", arguments, "MODEL.ARGS.strides", [8])
    image, anchors = np.zeros((128, 128, 3), np.uint8), 16 * 16 * (3 if family == "retinanet" else 1)
    assert len(vr.Predictor(WEIGHTS, size=128)(image)) == anchors
    assert len(vr.Predictor(WEIGHTS, size=128, overrides=["TEST.DETECTIONS_PER_IMAGE", 7])(image)) == 7
    assert len(vr.Predictor(WEIGHTS, size=128, threshold=1)(image)) <= 100


def test_each_tile_returns_all_that_reach_the_threshold(blocks):
    sure_of_everything(blocks, "fcos", [1], "MODEL.ARGS.strides", [8], "INPUT.MIN_SIZE_TEST", 128)
    found = vr.Predictor(WEIGHTS, tile=128)(np.zeros((128, 192, 3), np.uint8))
    centres = {
        (round((each["box"][0] + each["box"][2]) / 2), round((each["box"][1] + each["box"][3]) / 2))
        for each in found
        if each["score"] > 0.5
    }
    assert {(x, y) for x in range(8, 192, 8) for y in range(8, 128, 8)} <= centres


def test_a_model_whose_limit_cannot_be_lifted_is_said_to_have_one(blocks, capsys):
    @vr.MODELS.register("hundred", task="detection")
    class Hundred(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)

        def forward(self, images, targets=None):
            found = {"boxes": random_boxes(100), "scores": torch.ones(100), "labels": torch.zeros(100).long()}
            return {"loss": self.weight.sum()} if self.training else [found] * len(images.sizes)

    vr.train(blocks("MODEL.NAME", "hundred", "SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    assert main(["predict", "--weights", WEIGHTS, "--input", "blocks/val", "--output", "found", "--no-pictures"]) == 0
    assert "".join(capsys.readouterr()).count("Add a higher TEST.DETECTIONS_PER_IMAGE") == 1


@pytest.mark.parametrize("name", ["nms", "soft_nms"])
@pytest.mark.parametrize("family", ["fcos", "faster_rcnn"])
def test_an_object_between_two_classes_gets_one_box_across_classes(blocks, family, name):
    sure_of_everything(blocks, family, [0, 2], "MODEL.ARGS.strides", [32])

    def boxes(*overrides):
        found = vr.Predictor(WEIGHTS, overrides=["MODEL.NMS", name, *overrides])("blocks/val/0.png")
        return [tuple(each["box"]) for each in found if each["score"] > 0.45]

    both, one = boxes(), boxes("MODEL.NMS.ARGS.across_classes", "true")
    assert len(both) == 2 * len(set(both)) > 0
    assert sorted(one) == sorted(set(both))


@pytest.mark.parametrize(("across_classes", "labels"), [(False, ["red", "blue"]), (True, ["red"])])
def test_tiles_that_disagree_on_an_objects_class_give_one_box_across_classes(blocks, across_classes, labels):
    vr.train(blocks("SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    task = vr.Predictor(WEIGHTS, overrides=["MODEL.NMS.ARGS.across_classes", across_classes])._task
    tiles = [
        Tile((0, 0, 64, 64), (64, 64), 0, [{"label": "red", "score": 0.9, "box": [40, 20, 56, 36]}]),
        Tile((32, 0, 96, 64), (64, 64), 0, [{"label": "blue", "score": 0.7, "box": [8, 20, 24, 36]}]),
    ]
    assert [(each["label"], each["box"]) for each in task.merge_tiles(tiles, (64, 96))] == [
        (label, [40, 20, 56, 36]) for label in labels
    ]


def test_export_suppresses_across_classes_and_refuses_soft_nms(blocks, capsys):
    wide = ("MODEL.FCOS_HEAD.ARGS.first_distance", 2)
    vr.train(blocks(*wide, "MODEL.ARGS.score_threshold", 0.01, "SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    command = ["export", "--weights", WEIGHTS, "--output", "model.onnx"]
    assert main([*command, "MODEL.NMS", "soft_nms"]) == 2
    assert "add MODEL.NMS nms" in "".join(capsys.readouterr())
    assert main([*command, "MODEL.NMS.ARGS", "{across_classes: true, iou_threshold: 0.1}"]) == 0
    pixels = np.random.RandomState(0).rand(1, 3, 64, 96).astype(np.float32) * 255
    boxes = torch.from_numpy(onnxruntime.InferenceSession("model.onnx").run(["boxes"], {"images": pixels})[0])
    assert len(boxes) > 1
    assert ops.box_iou(boxes, boxes).nan_to_num().triu(1).max() <= 0.1


def test_predicting_with_a_stock_rcnn_warns_of_no_unused_key(blocks, capsys):
    small = {"BACKBONE": {"WEIGHTS": "", "FREEZE_AT": 0}, "DEVICE": "cpu"}
    data = ("DATASETS.ROOT", "blocks", "DATASETS.TEST", [], "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", "out")
    sizes = {"MIN_SIZE_TRAIN": 32, "MIN_SIZE_TEST": 32}
    vr.train(config("faster_rcnn_r18_small", "MODEL", small, "INPUT", sizes, *data, "SOLVER.MAX_ITER", 1))
    command = ["predict", "--weights", "out/model_final.pth", "--input", "blocks/val/0.png", "--output", "found"]
    assert main(command) == 0
    assert "no use for" not in "".join(capsys.readouterr())
    assert main([*command, "MODEL.ROI_MASK_HEAD.ARGS.convs", "2"]) == 0
    assert "no use for MODEL.ROI_MASK_HEAD." in "".join(capsys.readouterr())
