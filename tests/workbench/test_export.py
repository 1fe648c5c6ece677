import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from framework import MODELS, TRANSFORMS, ImageBatch, Predictor
from framework.annotations.trained_split import Split
from framework.cli import main
from framework.detection.models.parts.anchors import AnchorGrid
from framework.modeling.build import construct_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import write_weights
from framework.workbench.export import compare
from framework.workbench.export.cases import draw_test_image
from tests.runs import BLOCKS, REPOSITORY, TOY, config

FAMILIES = ("fcos", "retinanet", "faster_rcnn", "mask_rcnn", "keypoint_rcnn")
NAMES = Vocabulary(["red", "grün", "blue"], ["nose", "tail"])
FEW_REGIONS = ("MODEL.ARGS", "{proposals: [30, 30], anchor_scale: 2, strides: [8, 16, 32]}")
EXACT = {"ANCHORS": {"ARGS": {"exact": True, "sizes_first": True}}}
BGR = {"BACKBONE": {"NAME": "resnet18", "ARGS": {"input_format": "BGR"}}}
ALIGNED = {"ROI_POOLER": {"ARGS": {"aligned": True, "samples": 0}}}
DETECTRON2 = {
    "detectron2_cascade_rcnn": ("mask_rcnn", {**EXACT, **ALIGNED, "ROI_STAGE": "cascade"}),
    "detectron2_retinanet": ("retinanet", {**EXACT, **BGR, "ARGS": {"clips_before_nms": False}}),
}


@MODELS.register("export_quirk")
class Quirk(nn.Module):
    """A classifier with one thing that a trace gets wrong, or cannot hold."""

    def __init__(self, num_classes: int, quirk: str):
        super().__init__()
        self.quirk, self.head = quirk, nn.Linear(3 * 6 * 6 if quirk == "flat" else 3, num_classes)

    def forward(self, images, targets=None):
        means = images.mean((2, 3))
        features = {
            "value": lambda: means - means.max().item(),
            "batch": lambda: torch.stack([images[n].mean((1, 2)) for n in range(len(images))]),
            "size": lambda: images.sum((2, 3)) / int(images.shape[2] * images.shape[3]),
            "operator": lambda: torch.fft.fft2(images).abs().mean((2, 3)),
            "flat": lambda: images.flatten(1),
            "nan": lambda: means * torch.nan,
        }
        return self.head(features[self.quirk]())


@MODELS.register("export_spots", task="detection")
class Spots(nn.Module):
    """A box around each pixel of pure magenta, which the generated images lack."""

    def __init__(self, counts_in_python: bool = False):
        super().__init__()
        self.counts_in_python, self.reach = counts_in_python, nn.Parameter(torch.tensor(2.0))

    def forward(self, images, targets=None):
        red, green, blue = images.tensors[0]
        places = (red + blue - green > 6.7).nonzero().flip(1).float()
        places = places[: len(places)] if self.counts_in_python else places
        boxes, ones = torch.cat([places - self.reach, places + self.reach], 1), torch.ones_like(places[:, 0])
        return [{"boxes": boxes, "labels": ones.long(), "scores": ones}]


@TRANSFORMS.register("export_to_floats")
def to_floats(sample):
    return sample[0] / 255, sample[1]


def save(base, *overrides, file="model.pth"):
    """Random weights, large enough that scores and boxes vary with the image."""
    cfg = config(base, *overrides)
    model = construct_model(cfg, NAMES)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=10 if "bbox_" in name else 1)
    write_weights(Path(file), model, cfg.to_dict(), NAMES, 0, Split())
    return model.eval()


def quirky(quirk, *overrides):
    return save(TOY, "MODEL.NAME", "export_quirk", "MODEL.ARGS.quirk", quirk, "INPUT.SIZE", 16, *overrides)


def export(*more, weights="model.pth", output="model.onnx"):
    return main(["export", "--weights", str(weights), "--output", str(output), *more])


def opened(file="model.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def run(session, pixels):
    values = session.run(None, {"images": pixels.float().numpy()})
    return {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), values, strict=True)}


def metadata(session):
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


def noise(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(sum(shape)))


def normalised(pixels, mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375)):
    return (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


def documented_predictions():
    page = (REPOSITORY / "docs" / "export.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.search(r"^```python\n(.*?)^```$", page, re.M | re.S)[1], scope)
    return scope["predictions"]


@pytest.fixture(scope="module", params=[*FAMILIES, *DETECTRON2])
def detector(request, tmp_path_factory):
    """A model, and the folder of its two files."""
    folder, family = tmp_path_factory.mktemp("exported"), request.param
    options = FEW_REGIONS if "rcnn" in family else ("MODEL.ARGS.score_threshold", 0.03)
    limits = ("TEST.DETECTIONS_PER_IMAGE", 40, "INPUT.MAX_SIZE_TEST", 96)
    family, parts = DETECTRON2.get(family, (family, {}))
    model = save(BLOCKS, "MODEL.NAME", family, *options, "MODEL", parts, *limits, file=folder / "model.pth")
    draw_test_image((64, 96)).save(folder / "a.png")  # so that the trace needs no padding
    assert export("--input", str(folder / "a.png"), weights=folder / "model.pth", output=folder / "model.onnx") == 0
    return model, folder


@torch.no_grad()
def test_a_detector_gives_pytorchs_detections_at_any_size(detector):
    model, folder = detector
    session = opened(folder / "model.onnx")
    options = {"box_masks": True} if hasattr(model, "roi_heads") else {}
    for size in ((64, 96), (131, 77), (40, 203), (9, 14)):
        pixels = noise(1, 3, *size)
        (expected,) = model(ImageBatch(normalised(pixels), [size]), **options)
        assert len(expected["boxes"]) or size == (9, 14)
        torch.testing.assert_close(run(session, pixels), expected, atol=5e-3, rtol=0)


def test_a_detectors_graph_has_no_branch(detector):
    def operators(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                yield from operators(attribute.g)

    # From a branch for no boxes, OpenVINO returns a row of uninitialised memory.
    assert {"If", "NonMaxSuppression"} & set(operators(onnx.load(detector[1] / "model.onnx").graph)) == {
        "NonMaxSuppression"
    }


def test_a_detectors_file_says_what_its_outputs_mean_and_how_to_resize(detector):
    onnx.checker.check_model(detector[1] / "model.onnx", full_check=True)
    session = opened(detector[1] / "model.onnx")
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("images", [1, 3, "height", "width"])]
    assert session.get_outputs()[0].shape == ["detections", 4]
    wanted = {
        "format": 2,
        "task": "detection",
        "classes": NAMES.classes,
        "keypoints": NAMES.keypoints,
        "test_transforms": [{"name": "resize_short_side", "args": {"short_sides": [64], "longest_side": 96}}],
    }
    assert {key: metadata(session)[key] for key in wanted} == wanted


def test_the_documented_example_gives_a_detectors_predictions(detector):
    Path("model.onnx").write_bytes((detector[1] / "model.onnx").read_bytes())
    draw_test_image((128, 180)).save("photo.jpg")  # halved, which Pillow and PyTorch round alike
    expected, got = Predictor(detector[1] / "model.pth")("photo.jpg"), documented_predictions()
    assert expected
    for ours, theirs in zip(expected, got, strict=True):
        assert theirs.keys() == ours.keys()
        assert theirs["label"] == ours["label"]
        for key in ours.keys() & {"score", "box", "keypoints"}:
            np.testing.assert_allclose(theirs[key], ours[key], atol=0.01)
        if "mask" in ours:
            assert (theirs["mask"] != np.asarray(ours["mask"])).sum() <= 2


def test_a_detector_that_finds_nothing_is_checked_on_weaker_detections_and_gives_empty_outputs(capsys):
    heads = ("MODEL.KEYPOINT_ON", True, "MODEL.ROI_MASK_HEAD.ARGS.norm", "group")
    save(BLOCKS, "MODEL.NAME", "mask_rcnn", *FEW_REGIONS, "MODEL.ARGS.score_threshold", 1.0, *heads)
    assert export() == 0
    assert int(re.search(r"PyTorch's (\d+) detections", capsys.readouterr().out)[1]) > 20
    assert {name: tuple(value.shape) for name, value in run(opened(), noise(1, 3, 50, 70)).items()} == {
        "boxes": (0, 4),
        "labels": (0,),
        "scores": (0,),
        "box_masks": (0, 1, 28, 28),
        "keypoints": (0, 2, 3),
        "keypoints_scores": (0, 2),
    }


def test_misplaced_boxes_are_noticed_though_none_passes_the_threshold(monkeypatch, capsys):
    def shifted_when_traced(self, *arguments, honest=AnchorGrid.__call__):
        return [each + float(torch.jit.is_tracing()) for each in honest(self, *arguments)]

    monkeypatch.setattr(AnchorGrid, "__call__", shifted_when_traced)
    save(BLOCKS, "MODEL.ARGS", "{score_threshold: 1, strides: [8, 16]}")
    assert export() == 2
    assert "The exported graph is not the model" in capsys.readouterr().err
    assert os.listdir() == ["model.pth"]


def test_scores_that_differ_by_rounding_alone_do_not_fail_a_right_graph(monkeypatch):
    save(BLOCKS, "MODEL.ARGS", "{score_threshold: 0.01, strides: [8, 16]}")
    content = torch.load("model.pth")
    for name in ("classification_head.cls_logits", "regression_head.bbox_ctrness"):
        content["model"][f"head.{name}.weight"] *= 3e-5
    torch.save(content, "model.pth")
    assert export() == 0
    monkeypatch.setattr(compare, "_ROUNDING", 0)
    assert export() == 2


@torch.no_grad()
def test_a_classifier_gives_pytorchs_logits_for_any_batch_and_size():
    transforms = ("INPUT.TEST_TRANSFORMS", "center_crop", "INPUT.SIZE", [24, 32])
    model = save(TOY, "MODEL.ARGS", "{batch_norm: true, dropout: 0.5}", *transforms)
    assert export(output="new/model.onnx") == 0
    os.rename("new/model.onnx", "model.onnx")
    session = opened()
    for shape in ((1, 3, 24, 32), (5, 3, 9, 13)):
        pixels = noise(*shape)
        torch.testing.assert_close(run(session, pixels)["logits"], model(normalised(pixels)), atol=1e-4, rtol=0)

    draw_test_image((91, 75)).save("photo.jpg")
    expected = Predictor("model.pth")("photo.jpg")
    assert documented_predictions() == [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in expected]


@torch.no_grad()
def test_a_grey_model_of_one_size_says_so_in_its_input():
    model = save("mnist_cnn")
    assert export() == 0
    session, pixels = opened(), noise(7, 1, 28, 28)
    assert session.get_inputs()[0].shape == ["batch", 1, 28, 28]
    expected = model(normalised(pixels, [33.3285], [78.5655]))
    torch.testing.assert_close(run(session, pixels)["logits"], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_floats_from_the_test_transforms_are_not_normalised_again(capsys):
    model = save(TOY, "INPUT.TEST_TRANSFORMS", "[resize, export_to_floats]", "INPUT.SIZE", 8)
    assert export() == 0
    assert "give floats" in capsys.readouterr().out
    session, floats = opened(), noise(2, 3, 8, 8) / 255
    assert metadata(session)["normalises"] is False
    torch.testing.assert_close(run(session, floats)["logits"], model(floats), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("value", "logits differ from PyTorch's by"),
        ("batch", "The exported graph is not the model"),
        ("size", "logits differ from PyTorch's by"),
        ("operator", "cannot be exported.*fft"),
        ("flat", "fails on an image at 16x16 pixels.*--input"),
        ("nan", "logits are NaN"),
    ],
)
def test_a_failed_export_says_why_and_leaves_an_older_file_alone(quirk, message, capfd):
    quirky(quirk)
    Path("model.onnx").write_bytes(older := onnx.StringStringEntryProto(key="visionrig", value="0").SerializeToString())
    assert export() == export(output="new/model.onnx") == 2
    printed = capfd.readouterr()
    assert re.match(f"error: .*{message}", printed.err)
    assert "graph(" not in printed.out
    assert sorted(os.listdir()) == ["model.onnx", "model.pth"]
    assert Path("model.onnx").read_bytes() == older


def test_a_graph_that_is_right_at_the_transforms_size_alone_takes_no_other(capsys):
    quirky("size", "INPUT.TEST_TRANSFORMS", "resize")
    assert export() == 0
    assert "WARNING: The file takes 16x16 pixels only" in capsys.readouterr().out
    assert opened().get_inputs()[0].shape == ["batch", 3, 16, 16]


def test_an_image_gives_the_size_that_the_weight_file_lacks():
    quirky("flat")
    draw_test_image((6, 6)).save("small.png")
    assert export("--input", "small.png") == 0
    assert opened().get_inputs()[0].shape == ["batch", 3, 6, 6]


def test_a_plugins_model_needs_its_file(capsys):
    save("mnist_cnn")
    content = torch.load("model.pth")
    content["config"]["MODEL"]["NAME"] = "export_from_a_file"
    torch.save(content, "model.pth")
    Path("exported_plugin.py").write_text(
        "from framework import MODELS\nfrom framework.classification.small_cnns import MnistCnn\n"
        "@MODELS.register('export_from_a_file')\nclass Mine(MnistCnn): ...\n"
    )
    assert export() == 2
    assert "--plugins" in capsys.readouterr().err
    assert export("--plugins", "exported_plugin.py") == 0


def test_a_plugins_detector_is_not_passed_without_detections_to_compare(capsys):
    pixels = np.zeros((64, 80, 3), dtype=np.uint8)
    pixels[10:16, 20:25] = 255, 0, 255
    Image.fromarray(pixels).save("spots.png")
    save(BLOCKS, "MODEL.NAME", "export_spots", "MODEL.ARGS.counts_in_python", True)
    assert export("--input", "spots.png") == 2
    assert "is not the model" in capsys.readouterr().err

    save(BLOCKS, "MODEL.NAME", "export_spots")
    assert export() == 2
    assert re.search("no detections to compare.*--input", capsys.readouterr().err)
    assert export("--input", "spots.png") == 0
    one = torch.zeros(1, 3, 9, 9)
    one[0, ::2, 4, 7] = 255
    assert run(opened(), one)["boxes"].tolist() == [[5, 2, 9, 6]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "model.pth"], "ends in .onnx"),
        (["--output", "model.pth/model.onnx"], "cannot be written"),
        (["--input", "absent.png"], "there is no file"),
        (["--input", "model.pth"], "model.pth"),
    ],
)
def test_a_wrong_path_is_named(arguments, message, capsys):
    save("mnist_cnn")
    assert export(*arguments) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["model.pth"]


def test_a_missing_package_is_named_with_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export() == 2
    assert "pip install onnxruntime" in capsys.readouterr().err
