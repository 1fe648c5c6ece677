import json
import math
from pathlib import Path

import pytest
import torch

from framework import make_lr_scheduler, make_optimizer, train
from tests.runs import config, losses

HEADLINES = {
    "faster_rcnn": "bbox",
    "mask_rcnn": "segm",
    "keypoint_rcnn": "keypoints",
    "retinanet": "bbox",
    "fcos": "bbox",
    "oriented_fcos": "obb",
}
RECIPES = [f"{family}_r50_fpn_1x" for family in HEADLINES] + [
    f"{family}_r18_small" for family in ("fcos", "oriented_fcos", "faster_rcnn", "mask_rcnn")
]


@pytest.fixture
def two_coco_images(real_data):
    """Of each split, with people in them."""
    source, root = real_data / "coco", Path("coco")
    (root / "annotations").mkdir(parents=True)
    for file in (source / "annotations").iterdir():
        document = json.loads(file.read_bytes())
        people = [r["image_id"] for r in document["annotations"] if r["category_id"] == 1 and r.get("num_keypoints", 1)]
        kept = list(dict.fromkeys(people))[:2]
        document["images"] = [image for image in document["images"] if image["id"] in kept]
        document["annotations"] = [record for record in document["annotations"] if record["image_id"] in kept]
        (root / "annotations" / file.name).write_text(json.dumps(document))
    for split in ("train2017", "val2017"):
        (root / split).symlink_to(source / split)
    return root


@pytest.mark.real_data
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_runs_two_real_steps(two_coco_images, recipe):
    small = {"INPUT.MIN_SIZE_TRAIN": 128, "INPUT.MIN_SIZE_TEST": 128, "TEST.DETECTIONS_PER_IMAGE": 3}
    short = {"SOLVER.IMS_PER_BATCH": 2, "SOLVER.MAX_ITER": 2, "DATASETS.ROOT": two_coco_images, "OUTPUT_DIR": "out"}
    scores = train(config(recipe, *(word for pair in (small | short).items() for word in pair)))
    assert list(losses("out")) == [1, 2]
    assert all(math.isfinite(loss) and loss > 0 for loss in losses("out").values())
    assert next(iter(scores)) == f"{HEADLINES[recipe.partition('_r18')[0].partition('_r50')[0]]}/AP"
    assert "has no use for" not in Path("out/log.txt").read_text()


@pytest.mark.parametrize("family", HEADLINES)
def test_the_1x_recipes_have_the_standard_schedule(family):
    cfg = config(f"{family}_r50_fpn_1x")
    optimizer = make_optimizer(cfg, torch.nn.Linear(1, 1))
    scheduler, (group,) = make_lr_scheduler(cfg, optimizer, 7393), optimizer.param_groups
    rates = {}
    for step in (0, 500, 1000, 59_999, 60_000, 80_000):
        scheduler.seek(step, cfg.SOLVER.MAX_ITER)
        rates[step] = group["lr"] / (2e-4 if "rcnn" in family else 1e-4)
    assert rates == pytest.approx({0: 0.001, 500: 0.5005, 1000: 1, 59_999: 1, 60_000: 0.1, 80_000: 0.01})
    assert (type(optimizer), group["weight_decay"]) == (torch.optim.AdamW, 0.05)
    assert (90_000, 16, family) == (cfg.SOLVER.MAX_ITER, cfg.SOLVER.IMS_PER_BATCH, cfg.MODEL.NAME)
