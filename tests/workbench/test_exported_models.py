import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import ops
from torchvision.models.resnet import BasicBlock

from framework import MODELS, RUNTIMES, ImageBatch, Predictor, UserError, train
from framework.annotations.trained_split import Split
from framework.cli import main
from framework.exported.branches import all_nodes
from framework.exported.open_vino import import_openvino
from framework.modeling.build import construct_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import write_weights
from framework.workbench.export.cases import draw_test_image
from framework.workbench.export.int8 import float_layer_choices
from framework.workbench.export.quantise import Quantiser
from framework.workbench.export.scoring import Scorer
from tests.block_files import write_blocks
from tests.releases import check_out, run_release
from tests.runs import BLOCKS, TOY, config

BOTH = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
NAMES = Vocabulary(["red", "grün", "blue"])
FCOS = ("MODEL.ARGS", "{score_threshold: 0.03, strides: [8, 16]}")
MASK_RCNN = ("MODEL.NAME", "mask_rcnn", "MODEL.ARGS", "{proposals: [30, 30], anchor_scale: 2, strides: [8, 16]}")


@MODELS.register("exported_spots", task="detection")
class Spots(nn.Module):
    """A box around each pixel of pure magenta, after torchvision's own NMS."""

    def __init__(self):
        super().__init__()
        self.reach = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, targets=None):
        red, green, blue = images.tensors[0]
        places = (red + blue - green > 6.7).nonzero().flip(1).float()
        boxes, ones = torch.cat([places - self.reach, places + self.reach], 1), torch.ones_like(places[:, 0])
        kept = ops.batched_nms(boxes, ones, ones.long(), 0.5)
        return [{"boxes": boxes[kept], "labels": ones.long()[kept], "scores": ones[kept]}]


def save(file, base, *overrides):
    """Random weights, large enough that scores and boxes vary with the image."""
    cfg = config(base, "INPUT.MAX_SIZE_TEST", 96, *overrides)
    model = construct_model(cfg, NAMES)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=10 if "bbox_" in name else 1)
    write_weights(Path(file), model, cfg.to_dict(), NAMES, 0, Split())
    return model.eval()


def export(weights, output, *more):
    return main(["export", "--weights", str(weights), "--output", str(output), *map(str, more)])


def evaluate(base, weights, *more):
    words = ["OUTPUT_DIR", "scored", "MODEL.WEIGHTS", str(weights), *map(str, more)]
    assert main(["train", "--config", str(base), "--eval-only", *words]) == 0
    return json.loads(Path("scored/results.json").read_bytes())


def assert_same(actual, expected):
    assert [each["label"] for each in actual] == [each["label"] for each in expected]
    for theirs, ours in zip(actual, expected, strict=True):
        assert theirs.keys() == ours.keys()
        for key in ours.keys() & {"score", "box"}:
            np.testing.assert_allclose(theirs[key], ours[key], atol=0.01 if key == "box" else 1e-3)
        if "mask" in ours:
            assert (np.asarray(theirs["mask"]) != np.asarray(ours["mask"])).sum() <= 2


def operators(file):
    return [node.op_type for node in all_nodes(onnx.load(file).graph.node)]


@pytest.fixture(scope="module", params=[FCOS, MASK_RCNN], ids=["fcos", "mask_rcnn"])
def detector(request, tmp_path_factory):
    """The folder of a detector's model.pth and model.onnx."""
    folder = tmp_path_factory.mktemp("exported")
    save(folder / "model.pth", BLOCKS, *request.param, "TEST.DETECTIONS_PER_IMAGE", 12)
    assert export(folder / "model.pth", folder / "model.onnx") == 0
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The folder of a trained classifier's run, with its model.onnx."""
    folder = tmp_path_factory.mktemp("classifier")
    write_colours(folder / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISIONRIG_CACHE", str(folder / "cache"))
        train(config(TOY, *COLOURS, "DATASETS.ROOT", str(folder / "data"), "OUTPUT_DIR", str(folder / "run")))
    assert export(folder / "run/model_final.pth", folder / "model.onnx") == 0
    return folder


COLOURS = (
    *("DATASETS.TRAIN", "[{NAME: classification, ARGS: {split: train}}]", "DATASETS.HOLDOUT", 0.4),
    *("DATASETS.TEST", "[{NAME: classification, ARGS: {split: val}}]", "INPUT.SIZE", 16),
    *("INPUT.TRAIN_TRANSFORMS", "resize", "INPUT.TEST_TRANSFORMS", "resize", "SOLVER.MAX_EPOCHS", 2),
)


def write_colours(folder):
    """Noise with a tint of its class, and no validation split."""
    random = np.random.default_rng(0)
    for number in range(45):
        pixels = random.integers(180, size=(20, 20, 3), dtype=np.uint8)
        pixels[..., number % 3] += 60
        (folder / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"class{number % 3}" / f"{number}.png")


@BOTH
def test_a_detectors_file_predicts_as_its_weights_do_whole_and_in_tiles(detector, runtime):
    images = [draw_test_image(size) for size in ((128, 180), (90, 70))]
    for options in ({}, {"tile": 128}):
        expected = Predictor(detector / "model.pth", threshold=1, **options)(images)
        actual = Predictor(detector / "model.onnx", threshold=1, runtime=runtime, **options)(images)
        assert all(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("model", [FCOS, MASK_RCNN], ids=["fcos", "mask_rcnn"])
def test_a_detector_that_finds_nothing_gives_no_rows_under_openvino(model):
    save("model.pth", BLOCKS, *model, "MODEL.ARGS.score_threshold", 1.0)
    assert export("model.pth", "model.onnx") == 0
    assert Predictor("model.onnx", runtime="openvino")([draw_test_image((64, 96))] * 2) == [[], []]


def test_torchvisions_nms_in_a_plugin_exports_no_branch():
    save("model.pth", BLOCKS, "MODEL.NAME", "exported_spots")
    image = draw_test_image((64, 80)).point(lambda value: 0)
    blank = image.copy()
    image.putpixel((20, 10), (255, 0, 255))
    image.save("spot.png")
    assert export("model.pth", "model.onnx", "--input", "spot.png") == 0
    assert "If" not in operators("model.onnx")
    found, nothing = Predictor("model.onnx", runtime="openvino")([image, blank])
    assert ([each["box"] for each in found], nothing) == ([[18, 8, 22, 12]], [])


@torch.no_grad()
@pytest.mark.parametrize("model", [FCOS, MASK_RCNN], ids=["fcos", "mask_rcnn"])
def test_a_fixed_batch_has_padded_detections_and_their_count(model, capsys):
    network = save("model.pth", BLOCKS, *model, "TEST.DETECTIONS_PER_IMAGE", 500)
    draw_test_image((64, 96)).save("a.png")
    assert export("model.pth", "model.onnx", "--batch", 2, "--input", "a.png") == 0
    assert "takes 96x64 pixels only" in capsys.readouterr().out
    graph = onnx.load("model.onnx").graph
    shapes = {e.name: [d.dim_value for d in e.type.tensor_type.shape.dim] for e in (*graph.input, *graph.output)}
    shapes.pop("box_masks", None)
    assert shapes == {
        "images": [2, 3, 64, 96],
        "boxes": [2, 500, 4],
        "labels": [2, 500],
        "scores": [2, 500],
        "count": [2],
    }

    pixels = torch.randint(256, (2, 3, 64, 96), generator=torch.Generator().manual_seed(0)).float()
    outputs = RUNTIMES.get("openvino")(Path("model.onnx").read_bytes(), 1)({"images": pixels.numpy()})
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)))
    for image, expected in enumerate(network(ImageBatch((pixels - mean) / std, [(64, 96)] * 2))):
        count = outputs["count"][image]
        assert 0 < count == len(expected["scores"]) < 500
        np.testing.assert_allclose(outputs["scores"][image, :count], expected["scores"], atol=1e-4)
        assert not outputs["boxes"][image, count:].any()

    images = [draw_test_image((64, 96)).rotate(angle) for angle in (0, 180, 3)]  # so that a batch is not full
    expected = Predictor("model.pth")(images)
    for actual, own in zip(Predictor("model.onnx")(images), expected, strict=True):
        assert len(actual) == len(own)
        assert_same(actual[:5], own[:5])


def test_a_detectors_file_is_scored_as_its_weights_are():
    write_blocks(Path("blocks"))
    train(config(BLOCKS, *FCOS, "OUTPUT_DIR", "run", "SOLVER.MAX_ITER", 30, "SOLVER.BASE_LR", 0.01))
    assert export("run/model_final.pth", "model.onnx") == 0
    expected = json.loads(Path("run/results.json").read_bytes())
    assert expected["bbox/AP50"] > 0
    assert evaluate(BLOCKS, "model.onnx", "--runtime", "openvino") == pytest.approx(expected, abs=0.1)

    assert export("run/model_final.pth", "int8.onnx", "--int8", "--data", "blocks", "--max-loss", 100) == 0
    recorded = json.loads({each.key: each.value for each in onnx.load("int8.onnx").metadata_props}["int8"])
    assert recorded["float_score"] == pytest.approx(expected["bbox/AP"], abs=0.1)
    assert recorded["score"] == pytest.approx(evaluate(BLOCKS, "int8.onnx")["bbox/AP"])


@BOTH
def test_a_classifiers_file_is_scored_on_its_runs_hold_out(classifier, runtime):
    results = evaluate(classifier / "run/config.yaml", classifier / "model.onnx", "--runtime", runtime)
    assert results == pytest.approx(json.loads((classifier / "run/results.json").read_bytes()), abs=1e-3)


def test_a_classifier_of_a_fixed_batch_takes_any_number_of_images(classifier):
    assert export(classifier / "run/model_final.pth", "model.onnx", "--batch", 3) == 0
    images = sorted(classifier.glob("data/*/*.png"))[::9]
    expected = Predictor(classifier / "run/model_final.pth")(images)
    for pair in zip(Predictor("model.onnx")(images), expected, strict=True):
        assert_same(*pair)


def test_int8_prints_both_files_figures_and_refuses_too_large_a_loss(classifier, monkeypatch, capsys):
    command = (classifier / "run/model_final.pth", "int8.onnx", "--int8", "--data", classifier / "data")
    scores = iter([90.0, 88.5, 90.0, 88.5])
    monkeypatch.setattr(Scorer, "on_validation", lambda self, model: next(scores))
    assert export(*command) == 2
    assert "from 90.00 to 88.50, which loses over 1. To accept that, add --max-loss 1.5" in capsys.readouterr().err
    assert not Path("int8.onnx").exists()
    assert export(*command, "--max-loss", 1.5) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines() if " MB " in line] == ["ms", "ms"]
    assert "QuantizeLinear" in operators("int8.onnx")


@BOTH
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_an_int8_graph_is_close_to_the_float_one_and_a_quarter_of_its_size(runtime):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 64, 3)
    stem.weight[0], stem.bias[0] = 1e-20, 1  # a channel whose weights have decayed
    model = nn.Sequential(stem, nn.ReLU(), nn.MaxPool2d(2), BasicBlock(64, 64), nn.Conv2d(64, 2, 1)).eval()
    images = torch.rand(9, 1, 3, 18, 18) - 0.3
    torch.onnx.export(model, (images[0],), "a.onnx", input_names=["images"], output_names=["y"], dynamo=False)
    quantiser = Quantiser(content := Path("a.onnx").read_bytes(), images[1:])
    assert len(quantiser.layers) == 3

    def error(graph):
        actual = RUNTIMES.get(runtime)(graph.SerializeToString(), 1)({"images": images[0].numpy()})["y"]
        return float((torch.tensor(actual) - model(images[0])).norm() / model(images[0]).norm())

    onnx.checker.check_model(quantiser(), full_check=True)
    assert quantiser().ByteSize() < 0.3 * len(content)
    assert error(quantiser(quantiser.layers)) < 1e-5 < error(quantiser()) < 0.05
    assert error(quantiser(quantiser.layers[:1])) < 0.05


def test_the_layers_that_cost_most_accuracy_are_the_first_to_stay_in_float():
    costs = dict.fromkeys("abcdefgh", 0.01) | {"c": 30, "g": 2}

    def loss_of(in_float):
        return sum(cost for name, cost in costs.items() if name not in in_float)

    choices = list(float_layer_choices(list(costs), loss_of))
    assert choices[:3] == [[], ["c"], ["c", "g"]]
    assert len(choices[-1]) == 7


def test_a_plugin_can_be_the_runtime(classifier):
    @RUNTIMES.register("constant")
    def constant(content: bytes, threads: int):
        return lambda inputs: {"logits": np.tile(np.float32([0, 9, 0]), (len(inputs["images"]), 1))}

    words = ["--weights", classifier / "model.onnx", "--input", classifier / "data/class0", "--output", "out"]
    assert main(["predict", *map(str, words), "--runtime", "constant", "--no-pictures"]) == 0
    assert {each["predictions"][0]["label"] for each in json.loads(Path("out/predictions.json").read_bytes())} == {
        "class1"
    }


def test_openvino_is_imported_without_its_telemetry():
    import_openvino()
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
    assert "openvino_telemetry" not in sys.modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "openvimo"}, "Did you mean.*openvino"),
        ({"overrides": ["MODEL.PIXEL_MEAN", [1, 2, 3]]}, "MODEL.PIXEL_MEAN cannot change"),
        ({"device": "cuda"}, "The runtime decides"),
        ({"weights": "model.pth", "runtime": "openvino"}, "is for a .onnx file"),
        ({"weights": "cut.onnx"}, "is damaged"),
        ({"weights": "foreign.onnx"}, "lacks the metadata"),
    ],
)
def test_what_a_file_cannot_do_is_refused_with_its_cause(classifier, options, message):
    shutil.copy(classifier / "run/model_final.pth", "model.pth")
    Path("cut.onnx").write_bytes((classifier / "model.onnx").read_bytes()[:300])
    foreign = onnx.load(classifier / "model.onnx")
    del foreign.metadata_props[:]
    onnx.save(foreign, "foreign.onnx")
    with pytest.raises(UserError, match=message):
        Predictor(**{"weights": classifier / "model.onnx"} | options)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--int8"], "needs --data"), (["--data", "."], "only with --int8"), (["--batch", 0], "from 1 to 256")],
)
def test_wrong_options_are_refused_before_any_work(words, message, capsys):
    assert export("absent.pth", "model.onnx", *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.git
def test_a_file_that_the_release_exported_predicts_as_its_weights_do():
    code = f"""
import torch, tests.blocks_plugin
from pathlib import Path
from framework import get_cfg
from framework.annotations.holdout import Split
from framework.cli import main
from framework.modeling.build import construct_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import write_weights
cfg, names = get_cfg(), Vocabulary(["a", "b"])
cfg.merge_from_file({str(check_out("0da0089") / "tests/blocks.yaml")!r})
cfg.merge_from_list(["MODEL.ARGS", "{{score_threshold: 0.12, strides: [8, 16]}}", "TEST.DETECTIONS_PER_IMAGE", 9])
model = construct_model(cfg, names, False)
torch.nn.init.kaiming_normal_(model.head.classification_head.cls_logits.weight)
write_weights(Path("model.pth"), model, cfg.to_dict(), names, 0, Split())
assert main(["export", "--weights", "model.pth", "--output", "model.onnx"]) == 0
"""
    run_release(check_out("0da0089"), code)
    image, graph = draw_test_image((128, 180)), onnx.load("model.onnx")
    expected = Predictor("model.pth", threshold=1)(image)
    assert expected
    assert "If" in operators("model.onnx")
    (threshold,) = (each for each in graph.graph.initializer if each.name == "score_threshold")
    threshold.raw_data = np.float32(1).tobytes()
    onnx.save(graph, "none.onnx")
    for runtime in ("onnxruntime", "openvino"):
        assert_same(Predictor("model.onnx", runtime=runtime)(image), expected)
        assert Predictor("none.onnx", runtime=runtime)(image) == []
