import ast
import inspect
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoImageProcessor, DetrForObjectDetection

from framework import MODELS, ImageBatch, build_model, train
from framework.config.plugins import import_plugins
from framework.eval_only import evaluate
from tests.hf_checkpoints import NAMES, SIDE, write_checkpoint
from tests.runs import REPOSITORY, config, losses

PROJECT = REPOSITORY / "projects" / "detr"


def test_projects_import_only_the_public_api():
    nodes = [node for file in PROJECT.parent.rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {module for module in modules if module.startswith("framework")} == {"framework", "framework.detection"}


@pytest.fixture
def small(blocks):
    """The project's config for the blocks, with a small random DETR."""
    pretrained = str(write_checkpoint(Path("detr"), "detr"))
    sizes = ("INPUT.MIN_SIZE_TRAIN", SIDE, "INPUT.MIN_SIZE_TEST", SIDE, "SOLVER.PRECISION", "fp32")
    data = ("DATASETS.ROOT", "blocks", "DATALOADER.NUM_WORKERS", 0, "SOLVER.MAX_EPOCHS", 1, "LOG_INTERVAL", 1)
    return config(PROJECT / "config.yaml", "MODEL.ARGS.pretrained", pretrained, *sizes, *data)


@torch.no_grad()
def test_the_detections_are_those_of_transformers_own_processor(small):
    pixels, size = torch.randn(1, 3, 48, 80), (48, 80)
    (ours,) = build_model(small, NAMES).eval()(ImageBatch(pixels, [size]))
    outputs = DetrForObjectDetection.from_pretrained("detr")(pixels)
    (theirs,) = AutoImageProcessor.from_pretrained("detr").post_process_object_detection(outputs, 0, [size])
    order = theirs["scores"].argsort(descending=True)
    torch.testing.assert_close(ours, {key: values[order] for key, values in theirs.items()}, atol=1e-3, rtol=0)


def test_classes_that_the_data_lacks_leave_the_others_scores_as_they_were():
    import_plugins([str(PROJECT / "model.py")])
    ClassHead = inspect.getmodule(MODELS.entries()["detr"].target).ClassHead
    trained, features = torch.nn.Linear(8, 6), torch.randn(5, 8)
    torch.testing.assert_close(
        ClassHead(trained, [4, 1])(features).softmax(-1)[:, :2], trained(features).softmax(-1)[:, [4, 1]]
    )


def test_it_is_fine_tuned_on_other_classes_and_images_with_no_objects(small):
    scores = train(small)
    assert all(map(math.isfinite, losses("output/detr").values()))
    assert "bbox/AP-green" in scores
    assert evaluate(small) == scores
