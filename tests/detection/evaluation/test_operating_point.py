import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from framework.detection.evaluation.operating_point import BestF1


def best_f1(*images, is_scored=(True, True)):
    meter = BestF1(is_scored)
    for found, truth in images:
        flags = {key: [False] * len(truth["labels"]) for key in ("iscrowd", "difficult")}
        found, truth = (
            {key: torch.tensor(np.array(value)) for key, value in each.items()} for each in (found, flags | truth)
        )
        meter.add(found | {"boxes": found["boxes"].reshape(-1, 4), "labels": found["labels"].long()}, truth)
    return {name.removeprefix("bbox/"): value for name, value in meter.compute().items()}


def test_it_is_the_best_of_all_thresholds_by_pycocotools_matching():
    random, images, objects, records = np.random.RandomState(0), [], [], []
    for image in range(12):
        boxes = np.hstack([corners := random.uniform(0, 80, (5, 2)), corners + random.uniform(15, 40, (5, 2))])
        truth = {"boxes": boxes, "labels": random.randint(2, size=5), "iscrowd": random.rand(5) < 0.15}
        rows, noise = random.randint(5, size=9), random.uniform(0, 7, 9)
        moved = boxes[rows] + noise[:, None] * random.uniform(-1, 1, (9, 4))
        found = {"boxes": moved, "labels": truth["labels"][rows], "scores": (1 - noise / 7).round(2)}
        images.append((found, truth))
        for target, source, key in ((objects, truth, "iscrowd"), (records, found, "scores")):
            for (x1, y1, x2, y2), label, value in zip(*map(source.get, ("boxes", "labels", key)), strict=True):
                place = {"id": len(target) + 1, "image_id": image, "category_id": int(label), "area": 1}
                target.append(place | {"bbox": [x1, y1, x2 - x1, y2 - y1], key.removesuffix("s"): value.item()})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n} for n in range(12)],
        "annotations": objects,
        "categories": [{"id": 0}, {"id": 1}],
    }
    coco.createIndex()
    scoring = COCOeval(coco, coco.loadRes(records), "bbox")
    scoring.params.areaRng = scoring.params.areaRng[:1]
    scoring.evaluate()
    cells = list(filter(None, scoring.evalImgs))
    scores = np.concatenate([np.compress(~each["dtIgnore"][0], each["dtScores"]) for each in cells])
    is_right = np.concatenate([each["dtMatches"][0][~each["dtIgnore"][0]] > 0 for each in cells])
    count = sum(not each["iscrowd"] for each in objects)

    def figures(threshold):
        precision, recall = (
            100 * is_right[scores >= threshold].mean(),
            100 * is_right[scores >= threshold].sum() / count,
        )
        return {"F1": 2 / (1 / precision + 1 / recall), "precision": precision, "recall": recall}

    ours = best_f1(*images)
    threshold = ours.pop("threshold")
    assert scores.min() < threshold < scores.max()
    assert ours == pytest.approx(figures(threshold))
    assert ours["F1"] == pytest.approx(max(figures(each)["F1"] for each in scores))


def test_a_class_that_the_test_set_does_not_check_is_never_false():
    found = {"boxes": [[0, 0, 9, 9]] * 2, "labels": [1, 0], "scores": [0.9, 0.8]}
    truth = {"boxes": [[0, 0, 9, 9]], "labels": [0]}
    assert best_f1((found, truth))["precision"] == 50
    assert best_f1((found, truth), is_scored=(True, False))["precision"] == 100
    assert best_f1((found, truth | {"absent_labels": [], "partial_labels": []}))["precision"] == 100
    assert best_f1((found, truth | {"absent_labels": [1], "partial_labels": []}))["precision"] == 50


def test_with_no_right_box_there_is_no_threshold():
    nothing = best_f1(({"boxes": [], "labels": [], "scores": []}, {"boxes": [[0, 0, 9, 9]], "labels": [0]}))
    assert nothing == {"threshold": None, "F1": 0, "precision": None, "recall": 0}
