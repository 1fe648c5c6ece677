"""What setting a run up reads, and what it imports."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import framework as vr
from framework.eval_only import evaluate
from framework.weights import weight_file
from tests.digits import command
from tests.runs import REPOSITORY, TOY, final_weights, python
from tests.small_files import write_mnist


@pytest.fixture
def classifier(toy):
    """The config of a classifier, and two runs' weight files. head.pth lacks the backbone's tensors."""

    @vr.BACKBONES.register("one_layer")
    class OneLayer(nn.Conv2d):
        def __init__(self):
            super().__init__(3, 4, 3)

    settings = ("MODEL.NAME", "classifier", "MODEL.BACKBONE.NAME", "one_layer", "SOLVER.MAX_ITER", 1)
    vr.train(toy(*settings, "OUTPUT_DIR", "first"))
    torch.save({name: each for name, each in final_weights("first").items() if "backbone" not in name}, "head.pth")
    return settings


@pytest.fixture
def reads(classifier, monkeypatch):
    """Counts how often each weight file's content is read."""
    counts, read = Counter(), weight_file._read_content
    monkeypatch.setattr(weight_file, "_read_content", lambda path: counts.update([path.name]) or read(path))
    return counts


@pytest.mark.parametrize(
    "files",
    [
        {"MODEL.WEIGHTS": "first/model_final.pth"},
        {"MODEL.BACKBONE.WEIGHTS": "first/model_final.pth"},
        {"MODEL.WEIGHTS": "head.pth", "MODEL.BACKBONE.WEIGHTS": "first/model_final.pth"},
    ],
)
def test_a_new_run_reads_its_starting_weights_once_and_a_resumed_one_never(toy, classifier, reads, files):
    settings = (*classifier, *(word for pair in files.items() for word in pair), "SOLVER.BASE_LR", 0)
    for length in (1, 2):
        vr.train(toy(*settings, "SOLVER.MAX_ITER", length))
        assert reads == {Path(file).name: 1 for file in files.values()}
    torch.testing.assert_close(final_weights()["backbone.weight"], final_weights("first")["backbone.weight"])


def test_evaluating_a_bare_backbone_and_finding_a_learning_rate_read_it_once_each(toy, classifier, reads):
    settings = (*classifier, "MODEL.BACKBONE.WEIGHTS", "first/model_final.pth")
    evaluate(toy(*settings))
    assert reads == {"model_final.pth": 1}
    command("find-lr", "--config", TOY, "--steps", 20, *settings, "OUTPUT_DIR", "ramp")
    assert reads == {"model_final.pth": 2}


COUNT_LINES = """
import pathlib, sys
from framework.cli import main
assert main(["train", "--config", "mnist_cnn", "--data", "mnist", "SOLVER.MAX_ITER", "1"]) == 0
ours = [module for name, module in sys.modules.items() if name.partition(".")[0] == "framework"]
print(sum(pathlib.Path(module.__file__).read_bytes().count(b"\\n") for module in ours))
"""


@pytest.mark.slow
def test_a_run_of_mnist_cnn_loads_at_most_18000_of_our_lines():
    write_mnist(Path("mnist"))
    result = python("-c", COUNT_LINES, env={"PYTHONPATH": str(REPOSITORY)})
    assert result.returncode == 0, result.stdout
    assert 5_000 < int(result.stdout.split()[-1]) <= 18_000
