import re
from pathlib import Path

import pytest

from framework.cli import main
from tests.runs import BLOCKS

CLASSIFIER_MISTAKES = {
    "a bare loss": (
        '{"loss_cls": functional.cross_entropy(logits, targets)}',
        "logits.sum()",
        "Losses",
        "named losses",
    ),
    "a detached loss": ("(logits, targets)}", "(logits.detach(), targets)}", "Losses", "No gradient flows"),
    "a fixed width": ("(width, num_classes)", "(width, 10)", "Predictions", "`num_classes`"),
    "a softmax": ("return logits", "return logits.softmax(1)", "Predictions", "Take the softmax out"),
    "dropout in evaluation": ("return logits", "return functional.dropout(logits)", "Predictions", "self.training"),
    "a mean over the batch": ("return logits", "return logits - logits.mean(0)", "Predictions", "dimension 0"),
    "an unused layer": ("self.head =", "self.spare = nn.Linear(1, 1); self.head =", "Gradients", "spare.weight"),
    "layers in a list": (
        "self.head = nn.Linear(width, num_classes)",
        "layers = [nn.Linear(width, num_classes)]; self.head = lambda x: layers[0](x)",
        "Gradients",
        "nn.ModuleList",
    ),
    "the wrong sign": ("functional.cross_entropy(logits", "functional.cross_entropy(-logits", "Overfitting", "sign"),
    "state outside the state dict": (
        "self.head = nn.Linear(width, num_classes)",
        "self.head = nn.Linear(width, num_classes); self.head.mix = self.head.bias.detach().clone().normal_(); "
        "self.head.register_forward_hook(lambda layer, _, y: y + layer.mix)",
        "Saving",
        "head.mix",
    ),
    "a crash": ("mean((2, 3))", "flatten(1)", "Losses", r"model\.py\", line \d+, in forward"),
}
DETECTOR_MISTAKES = {
    "a mean over no objects": ("max(sum(map(len, true)), 1)", "sum(map(len, true))", "No objects", r"max\(count, 1\)"),
    "fewer losses with no objects": (
        "        count =",
        "        if not sum(map(len, true)): return {'loss_cls': logits.sum()}\n        count =",
        "No objects",
        "the same names",
    ),
    "boxes as fractions": ('"boxes": boxes[kept]', '"boxes": boxes[kept] / 128', "Overfitting", "input's pixels"),
    "logits as scores": ("logits.sigmoid().max(1)", "(logits + 9).max(1)", "Predictions", "Give 0 to 1"),
}


def check(capsys, *arguments):
    status = main(["check-model", "--config", *map(str, arguments)])
    return status, capsys.readouterr().out


def project(name, task, old="", new=""):
    name = re.sub(r"\W", "_", name)
    assert main(["new", name, "--task", task]) == 0
    model = Path("projects", name, "model.py")
    assert old in model.read_text()
    model.write_text(model.read_text().replace(old, new))
    return model.with_name("config.yaml"), "MODEL.ARGS.width", 12, "INPUT", {"SIZE": 32, "MIN_SIZE_TEST": 64}


@pytest.mark.parametrize("mistake", [*CLASSIFIER_MISTAKES, *DETECTOR_MISTAKES])
def test_a_planted_mistake_fails_its_check_with_the_fix(mistake, capsys):
    old, new, failing, fix = (CLASSIFIER_MISTAKES | DETECTOR_MISTAKES)[mistake]
    task = "detection" if mistake in DETECTOR_MISTAKES else "classification"
    status, text = check(capsys, *project(mistake, task, old, new))
    first_failure = re.search(r"^FAIL (.{13})(.*(?:\n .*)*)", text, re.M)
    assert (status, first_failure[1].strip()) == (2, failing), text
    assert re.search(fix, first_failure[2]), text


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_the_same_models_pass_with_no_mistake(task, capsys):
    status, text = check(capsys, *project(f"sound {task}", task))
    assert status == 0, text


def test_parameters_and_flops_are_those_counted_by_hand(capsys):
    status, text = check(capsys, "mnist_cnn")
    parameters = 16 * 10 + 32 * (16 * 9 + 1) + 128 * (32 * 49 + 1) + 4 * 129
    flops = 2 * (28 * 28 * 16 * 9 + 14 * 14 * 32 * 16 * 9 + 32 * 49 * 128 + 128 * 4)
    assert status == 0, text
    assert f"{parameters:,} parameters, {parameters:,} trained; {flops / 1e9:.3g} GFLOPs" in text
    assert "generated shapes stand in" in text


@pytest.mark.parametrize("model", ["fcos", "retinanet", "mask_rcnn", "keypoint_rcnn"])
def test_a_small_copy_of_each_built_in_detector_passes(blocks, model, capsys):
    arguments = {"proposals": [50, 20], "regions_per_image": 32, "anchor_scale": 4} if "rcnn" in model else {}
    status, text = check(capsys, BLOCKS, "MODEL", {"NAME": model, "ARGS": arguments})
    assert status == 0, text
