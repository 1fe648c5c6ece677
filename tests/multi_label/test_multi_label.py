from pathlib import Path

import numpy as np
import pytest
import torch

from framework import DATASETS, EVALUATORS, UserError, make_data_loader, train
from tests.dataset_files import write_image
from tests.runs import config


def recipe(*overrides):
    small = ("MODEL.BACKBONE", {"WEIGHTS": "", "FREEZE_AT": 0}, "INPUT.SIZE", 32, "DATALOADER.NUM_WORKERS", 0)
    return config("multi_label_r18", *small, "MODEL.DEVICE", "cpu", "SOLVER.PRECISION", "fp32", *overrides)


def average_precision(scores, truths):
    """By its definition: the sum, over thresholds, of the precision times the gain in recall."""
    total = recall = 0
    for threshold in sorted(set(scores), reverse=True):
        chosen = truths[scores >= threshold]
        total += chosen.mean() * (chosen.sum() / truths.sum() - recall)
        recall = chosen.sum() / truths.sum()
    return 100 * total


def test_the_scores_equal_their_definitions_with_ties_and_an_absent_class():
    random = np.random.RandomState(0)
    truths = (random.rand(60, 4) < 0.3) & [True, True, True, False]
    logits = np.round(random.randn(60, 4) + 2 * truths - 1).astype(np.float32)
    evaluator = EVALUATORS.get("multi_label")(list("abcd"))
    for rows in (slice(25), slice(25, None)):
        evaluator.process(torch.tensor(logits[rows]), torch.tensor(truths[rows]).float())
    scores, chosen = evaluator.compute(), logits >= 0
    precisions = [average_precision(logits[:, label], truths[:, label]) for label in range(3)]
    assert [scores[f"AP-{name}"] for name in "abcd"] == [*map(pytest.approx, precisions), None]
    assert scores["mAP"] == pytest.approx(np.mean(precisions))

    def f1(chosen, truths):
        return 200 / (1 / truths[chosen].mean() + 1 / chosen[truths].mean())

    assert scores["F1"] == pytest.approx(f1(chosen, truths))
    assert scores["macro_F1"] == pytest.approx(np.mean([f1(chosen[:, k], truths[:, k]) for k in range(3)]))


def targets_of(cfg):
    loader = make_data_loader(cfg)
    return sorted([name for name, has in zip(loader.classes, row, strict=True) if has] for row in next(loader).targets)


def test_tags_in_a_table_become_targets_and_left_and_right_swap_in_a_flip():
    for number in range(3):
        write_image(f"d/{number}.png")
    Path("d/train.csv").write_text("file,tags\n0.png,left hand;hat\n1.png,right hand;left hand\n2.png,\n")
    cfg = recipe("DATASETS.ROOT", "d", "DATASETS.TEST", [], "INPUT.TRAIN_TRANSFORMS", "[{NAME: flip, ARGS: {p: 1}}]")
    assert targets_of(cfg) == [[], ["hat", "right hand"], ["left hand", "right hand"]]


def own_dataset(name, classes, target):
    kind = type(name, (list,), {"classes": classes})
    DATASETS.register(name)(lambda: kind([(torch.zeros(3, 8, 8, dtype=torch.uint8), target)]))


@pytest.mark.parametrize("target", [[0, 2], torch.tensor([1.0, 0, 1]), [True, False, True], {"labels": [2, 0, 2]}])
def test_each_form_of_target_joins_other_datasets_by_name(target):
    own_dataset("first", ["a", "b", "c"], target)
    own_dataset("second", ["d", "c", "b"], target)
    assert targets_of(recipe("DATASETS.TRAIN", ["first", "second"], "DATASETS.TEST", [])) == [["a", "c"], ["b", "d"]]


def test_zeros_and_ones_as_integers_are_not_taken_for_labels():
    own_dataset("ambiguous", ["a", "b", "c"], [1, 0, 1])
    with pytest.raises(UserError, match="give them as floats"):
        targets_of(recipe("DATASETS.TRAIN", "ambiguous", "DATASETS.TEST", []))


@pytest.mark.slow
def test_the_recipe_learns_which_shapes_an_image_has():
    shapes = ("DATASETS.TRAIN", "shapes", "DATASETS.TEST", "[{NAME: shapes, ARGS: {split: val}}]", "INPUT.SIZE", 64)
    scores = train(recipe(*shapes, "SOLVER.BACKBONE_MULTIPLIER", 0.5, "SOLVER.MAX_ITER", 80))
    assert scores["mAP"] > 80  # half of the images have each shape
