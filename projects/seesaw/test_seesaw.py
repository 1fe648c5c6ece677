import math
from pathlib import Path

import pytest
import torch

import framework as vr
from framework.detection import CLASS_LOSSES

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [64, 64]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TRAIN", 64]


@pytest.fixture(scope="module")
def model_and_batch():
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list([*SMALL, "MODEL.BACKBONE", {"WEIGHTS": "", "FREEZE_AT": 0}, "SOLVER.PRECISION", "fp32"])
    return vr.build_model(cfg).train(), next(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"))


@pytest.fixture
def seesaw(model_and_batch):  # whose config has imported the plugin
    return CLASS_LOSSES.get("seesaw")()


def as_in_the_paper(logits, label, counts):
    """One region's loss and its gradient on the classes' logits. A `label` of -1 is the background."""
    background, exps = 1 / (1 + math.exp(-logits[0])), [math.exp(each) for each in logits[1:]]
    if label < 0:
        return -math.log(background), [0.0] * len(exps)
    scores, terms = [each / sum(exps) for each in exps], []
    own_count, own_score = max(counts[label], 1), max(scores[label], 0.01)
    for count, score, exp in zip(counts, scores, exps, strict=True):
        mitigation = (max(count, 1) / own_count) ** 0.8 if count < own_count else 1
        compensation = (score / own_score) ** 2 if score > own_score else 1
        terms.append(mitigation * compensation * exp)
    gradient = [term / sum(terms) - (number == label) for number, term in enumerate(terms)]
    return -math.log(1 - background) - math.log(exps[label] / sum(terms)), gradient


def test_the_loss_and_its_gradient_are_the_papers(seesaw):
    logits = (3 * torch.randn(40, 5, generator=torch.Generator().manual_seed(0))).requires_grad_()
    columns, counts = torch.arange(40) % 5, [900.0, 40.0, 3.0, 0.0]
    losses = seesaw(logits, torch.eye(5)[columns], torch.tensor(counts))
    losses.sum().backward()
    for row, column, loss, gradient in zip(logits.tolist(), columns.tolist(), losses, logits.grad, strict=True):
        expected_loss, expected_gradient = as_in_the_paper(row, column - 1, counts)
        assert loss.item() == pytest.approx(expected_loss, abs=1e-4)
        assert gradient[1:].tolist() == pytest.approx(expected_gradient, abs=1e-4)


def test_the_score_of_a_class_is_its_share_of_the_objectness(seesaw):
    scores = seesaw.scores(torch.tensor([[1 / 4, 3, 1]]).log())
    assert scores[0].tolist() == pytest.approx([0.2, 0.6, 0.2])


def test_the_model_trains_also_on_an_image_with_no_objects(model_and_batch):
    model, (images, targets) = model_and_batch
    targets[1] = {key: values[:0] for key, values in targets[1].items()}
    model(images, targets)["loss_classifier"].backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    assert gradients.isfinite().all()
    assert gradients.any()
