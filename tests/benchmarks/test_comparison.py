"""The comparison is of the same work, and the tuned models compute what the stock ones do."""

import pytest
import torch
from torch.nn import functional
from torchvision import models

from benchmarks.speed.comparison.jobs import JOBS
from framework import build_model
from framework.modeling.build import build_trained_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import read_weights
from tests.runs import config


def shapes(model):
    return sorted((tuple(weight.shape), weight.requires_grad) for weight in model.parameters())


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("recipe", "data"), [("coco_r18", "coco"), ("faster_rcnn_r18_small", "bccd"), ("fcos_r18_small", "bccd")]
)
def test_the_others_train_the_recipes_weights_on_its_batch(real_data, recipe, data):
    cfg = config(recipe, "DATASETS.ROOT", real_data / data, "MODEL.DEVICE", "cpu")
    job = JOBS[recipe](real_data / data, 0)
    assert shapes(job.model) == shapes(build_model(cfg))
    assert job.batches.batch_size == cfg.SOLVER.IMS_PER_BATCH


def test_the_tuned_resnet_has_the_loss_and_gradients_of_torchvisions():
    """In float64, since in float32 a ReLU's input that rounds across zero changes a gradient."""
    torch.manual_seed(0)
    stock = models.resnet18(num_classes=3)
    torch.save(stock.state_dict(), "stock.pth")
    cfg = config("coco_r18", "MODEL.DEVICE", "cpu")
    tuned = build_trained_model(cfg, Vocabulary(["a", "b", "c"]), read_weights("stock.pth")).double().train()
    images, labels = torch.randn(4, 3, 64, 64, dtype=torch.float64), torch.tensor([0, 1, 2, 0])
    assert not tuned.backbone.conv1.weight.is_contiguous()

    (ours,) = tuned(images.contiguous(memory_format=torch.channels_last), labels).values()
    theirs = functional.cross_entropy(stock.double()(images), labels)

    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0, check_dtype=False)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss, model in ((ours, tuned), (theirs, stock)))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)
