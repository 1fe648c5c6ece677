from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from framework import HOOKS, MODELS, Hook, build_model, train
from framework.detection.models.transformers.class_regression import Queries, fit_rows, make_example
from framework.modeling.class_names import pair_names
from framework.modeling.head_fitting import choose_images
from tests.runs import config, final_weights


@pytest.mark.parametrize(
    ("own", "trained", "expected"),
    [
        (["tvmonitor", "Dining_Table", "aeroplane", "date"], ["airplane", "dining table", "tv"], [2, 1, 0, None]),
        (
            ["buses", "wine glasses", "People", "ski", "horses"],
            ["bus", "wine glass", "person", "skis", "horse"],
            [0, 1, 2, 3, 4],
        ),
        (["pedestrian", "person"], ["person"], [None, 0]),
        (["pedestrian", "human"], ["person"], [None, None]),
        (["a", "A", "1", "1s", ""], ["A", "1", "a", ""], [2, 0, 1, None, None]),
    ],
)
def test_classes_are_paired_by_spelling_plural_and_synonym_but_never_by_a_guess(own, trained, expected):
    assert pair_names(own, trained) == expected


@MODELS.register("prototypes", task="detection")
class Prototypes(nn.Module):
    """A plugin's model, whose head counts the objects of each new class."""

    pretrained_classes, fit_images = ["Blue"], 100

    def __init__(self, num_classes):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(num_classes))

    def fit_head(self, batches, labels):
        assert (self.training, torch.is_grad_enabled()) == (False, False)
        for _, (target,) in batches:
            self.counts[labels] += torch.bincount(target["labels"], minlength=len(self.counts))[labels]

    def forward(self, images, targets):
        return {"loss": 0 * self.counts.sum()}


def test_a_plugins_model_fits_its_new_classes_once_on_the_training_images(blocks):
    run = ("MODEL.NAME", "prototypes", "DATASETS.TEST", [], "SOLVER.WEIGHT_DECAY", 0)
    for steps in (1, 2):
        train(blocks(*run, "SOLVER.MAX_ITER", steps))
        assert final_weights("output/blocks")["counts"].tolist() == [6, 6, 0]
    assert Path("output/blocks/log.txt").read_text().count("Fitting the head to 'red', 'green', on 10 ") == 1


def test_a_script_gets_a_fitted_model_and_a_hook_an_unfitted_one_at_every_start(blocks):
    seen = []

    @HOOKS.register("builds_a_model")
    class BuildsAModel(Hook):
        def before_restore(self, runner):
            seen.append(build_model(runner.cfg).counts.tolist())

    run = ("MODEL.NAME", "prototypes", "DATASETS.TEST", [], "HOOKS", "builds_a_model")
    assert build_model(blocks(*run)).counts.tolist() == [6, 6, 0]
    for steps in (1, 2):
        train(blocks(*run, "SOLVER.MAX_ITER", steps))
    assert seen == [[0, 0, 0]] * 2


def test_the_sample_is_bounded_and_seeded_and_has_the_rare_classes():
    class Images(list):
        parts = (SimpleNamespace(samples=SimpleNamespace(labels_of=None)),)
        image_labels = list.copy

    dataset = Images([[0]] * 500 + [[0, 1], [2], [2]])
    chosen = choose_images(dataset, [0, 1, 2], 12, seed=0)
    assert len(set(chosen)) == 12
    assert {500, 501, 502} < set(chosen)
    assert chosen == choose_images(dataset, [0, 1, 2], 12, seed=0) != choose_images(dataset, [0, 1, 2], 12, seed=1)


@pytest.mark.parametrize("is_softmax", [True, False])
@torch.no_grad()
def test_the_regression_finds_planted_classes_among_duplicate_boxes(is_softmax):
    """Each object has two queries on its box. Only one carries the class, and its box is not always the better."""
    torch.manual_seed(0)
    directions, labels, layer = 2 * torch.randn(2, 16), torch.tensor([0, 2]), nn.Linear(16, 3)

    def image():
        boxes, features = torch.cat([torch.rand(300, 2), torch.full((300, 2), 0.1)], 1), 5 + torch.randn(300, 16)
        objects = boxes[:2].clone()
        boxes[:4] = objects.repeat(2, 1) + torch.tensor([[0.001], [0.001], [0.002], [0.002]]) * torch.randn(4, 4)
        features[:2] += directions
        return Queries(features, boxes, torch.full((300,), 3.0), torch.zeros(300)), objects

    known = layer.weight[1].clone()
    fit_rows(layer, [make_example(*image(), labels) for _ in range(40)], labels.tolist(), is_softmax)
    logits = layer(image()[0].features)[:, labels] + 3
    scores = nn.functional.pad(logits, (0, 1)).softmax(1)[:, :2] if is_softmax else logits.sigmoid()
    assert (scores > 0.4).nonzero().tolist() == [[0, 0], [1, 1]]
    assert torch.equal(layer.weight[1], known)


@pytest.mark.real_data
def test_detr_finds_fruit_that_coco_lacks_before_its_first_step(real_data):
    still = ("SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "SOLVER.IMS_PER_BATCH", 1)
    assert train(config("detr_r50", "DATASETS.ROOT", real_data / "fruits_nuts", *still))["bbox/AP"] > 25
