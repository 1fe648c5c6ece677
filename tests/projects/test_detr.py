import ast
import inspect
import json
import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from framework import MODELS, train
from framework.eval_only import evaluate
from framework.registry.plugins import import_plugins
from tests.runs import REPOSITORY, config, losses

PROJECT = REPOSITORY / "projects" / "detr"


def test_projects_import_only_the_public_api():
    nodes = [node for file in PROJECT.parent.rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {module for module in modules if module.startswith("framework")} == {"framework"}


@pytest.mark.real_data
def test_the_written_detections_are_those_of_transformers_own_processor(real_data):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    folder = real_data / "coco" / "val2017"
    document = json.loads((real_data / "coco" / "annotations" / "instances_val2017.json").read_bytes())
    image = document["images"][0]
    Path("one.json").write_text(json.dumps(document | {"images": [image], "annotations": []}))
    data = [{"NAME": "detection", "ARGS": {"annotations": "one.json", "images": folder}}]
    evaluate(
        config(
            PROJECT / "config.yaml",
            "DATASETS",
            {"TRAIN": [], "TEST": data},
            "INPUT.MIN_SIZE_TEST",
            426,
            "SOLVER.PRECISION",
            "fp32",
        )
    )
    ours = [found for found in json.loads(Path("output/detr/detections_bbox.json").read_text()) if found["score"] > 0.8]

    name, size = "facebook/detr-resnet-50", {"shortest_edge": 426, "longest_edge": 1333}
    processor = AutoImageProcessor.from_pretrained(name, size=size)
    with torch.no_grad():
        outputs = DetrForObjectDetection.from_pretrained(name)(
            **processor(Image.open(folder / image["file_name"]), return_tensors="pt")
        )
    (theirs,) = processor.post_process_object_detection(outputs, 0.8, [(image["height"], image["width"])])
    order = theirs["scores"].argsort(descending=True)
    assert len(ours) >= 5
    assert [found["category_id"] for found in ours] == theirs["labels"][order].tolist()
    for found, (x1, y1, x2, y2) in zip(ours, theirs["boxes"][order].tolist(), strict=True):
        assert found["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=1)


def test_classes_that_the_data_lacks_leave_the_others_scores_as_they_were():
    import_plugins([str(PROJECT / "model.py")])
    ClassHead = inspect.getmodule(MODELS.entries()["detr"].target).ClassHead
    trained, features = torch.nn.Linear(8, 6), torch.randn(5, 8)
    torch.testing.assert_close(
        ClassHead(trained, [4, 1])(features).softmax(-1)[:, :2], trained(features).softmax(-1)[:, [4, 1]]
    )


@pytest.mark.slow
def test_it_is_fine_tuned_on_other_classes_and_images_with_no_objects(blocks):
    sizes = ("INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64, "TEST.IMS_PER_BATCH", 7)
    cfg = config(PROJECT / "config.yaml", "DATASETS.ROOT", "blocks", "SOLVER.MAX_EPOCHS", 1, "LOG_INTERVAL", 1, *sizes)
    scores = train(cfg)
    assert all(map(math.isfinite, losses("output/detr").values()))
    assert "bbox/AP-green" in scores
    assert evaluate(cfg) == scores
