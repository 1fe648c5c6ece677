import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import framework as vr
from framework.detection import ROI_BRANCHES, GroundTruth, Regions

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [64, 64]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TRAIN", 64]
FIELDS = {"type": vr.ObjectField("text", ["bus", "car", "van"]), "attributes.size": vr.ObjectField("number")}


@pytest.fixture(scope="module")
def model_and_batch():
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list([*SMALL, "MODEL.BACKBONE", {"WEIGHTS": "", "FREEZE_AT": 0}, "SOLVER.PRECISION", "fp32"])
    return vr.build_model(cfg).train(), next(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"))


def boxes_at(*lefts):
    return torch.tensor([[left, 0, left + 10, 10] for left in lefts], dtype=torch.float32).reshape(-1, 4)


def test_the_model_trains_also_on_an_image_with_no_objects(model_and_batch):
    model, (images, targets) = model_and_batch
    targets[1] = {key: values[:0] for key, values in targets[1].items()}
    model(images, targets)["loss_field_truncated"].backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    assert gradients.isfinite().all()
    assert gradients.any()


def test_the_branch_learns_the_given_values_and_nothing_from_the_missing_ones(model_and_batch):
    torch.manual_seed(0)
    branch, features = ROI_BRANCHES.get("attributes")(2, FIELDS, width=32), torch.randn(4, 2, 7, 7)
    values = {"type": torch.tensor([2, -1, 0, 1]), "attributes.size": torch.tensor([250, -3, math.nan, 0.5])}
    truth = GroundTruth([{"boxes": boxes_at(0, 20, 40, 60), "labels": torch.zeros(4, dtype=torch.int64), **values}])
    regions = Regions(truth.boxes[0], torch.zeros(4, dtype=torch.int64), torch.arange(4), truth)
    losses = branch.losses(features, regions)
    assert (losses["loss_field_type"] > 0).tolist() == [True, False, True, True]
    assert (losses["loss_field_attributes.size"] > 0).tolist() == [True, True, False, True]

    optimizer = torch.optim.Adam(branch.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        optimizer.zero_grad()
        sum(each.sum() for each in branch.losses(features, regions).values()).backward()
        optimizer.step()
        schedule.step()
    found = branch.predict(features, {})
    assert found["type"][[0, 2, 3]].tolist() == [2, 0, 1]
    assert found["type_score"][[0, 2, 3]].min() > 0.9
    assert found["attributes.size"][[0, 1, 3]].tolist() == pytest.approx([250, -3, 0.5], rel=0.02)


def test_an_object_is_scored_by_the_surest_detection_of_its_class(model_and_batch):
    evaluator = vr.EVALUATORS.get("attributes")(SimpleNamespace(vocabulary=vr.Vocabulary(["a", "b"], [], FIELDS)))
    # The left edge, the label, whether it is a crowd, the type and the size.
    objects = [(0, 0, 0, 1, 4), (20, 0, 0, 1, 4), (40, 0, 0, 2, math.nan), (60, 0, 0, -1, 8), (80, 0, 1, 0, 1)]
    objects += [(100, 0, 0, 0, 1), (120, 0, 0, 0, 1)]
    # The left edge, the label, the score, the type and the size. The last two have another class, or an IoU of 1 / 3.
    detections = [(0, 0, 0.5, 0, 99), (1, 0, 0.9, 1, 5), (20, 0, 0.8, 0, 2), (40, 0, 0.8, 2, 7), (60, 0, 0.8, 0, 8)]
    detections += [(80, 0, 0.8, 1, 50), (100, 1, 0.8, 0, 1), (125, 0, 0.8, 0, 1)]

    def columns(rows, third):
        lefts, *rest = zip(*rows, strict=True)
        named = zip(("labels", third, *FIELDS), map(torch.tensor, rest), strict=True)
        return {"boxes": boxes_at(*lefts), **dict(named)}

    found, truth = columns(detections, "scores"), columns(objects, "iscrowd")
    truth["iscrowd"] = truth["iscrowd"].bool()
    assert set(evaluator.compute().values()) == {None}
    evaluator.process([found, found], [truth, {key: values[:0] for key, values in truth.items()}])
    assert evaluator.compute() == pytest.approx(
        {
            "type/accuracy": 100 * 2 / 3,
            "type/balanced_accuracy": 75,
            "type/found": 60,
            "attributes.size/error": 1,
            "attributes.size/found": 60,
        }
    )
