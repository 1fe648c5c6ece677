"""A pretrained stem takes any number of bands, and on bands that repeat the colours it gives what it gave before."""

import pytest
import torch
from torch.nn import functional

from framework import ImageBatch
from framework.modeling.backbones.stem import spread_filters
from framework.modeling.build import construct_model, load_starting_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.starting import StartingWeights
from tests.hf_checkpoints import FAMILIES, NAMES, SIDE, settings, write_checkpoint
from tests.runs import config

CLASSES = Vocabulary(["a", "b"])


def with_bands(count):
    return "INPUT.BAND_RANGES", [[0, 1]] * count


def repeated(images, bands):
    return images[:, torch.arange(bands) % 3]


def start(*overrides):
    cfg = config("classify_r18", "MODEL.BACKBONE.WEIGHTS", "", *overrides)
    return load_starting_model(cfg, CLASSES, StartingWeights(cfg)).eval()


@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_a_grey_image_gives_the_same_output_from_any_number_of_bands(bands):
    weight, grey = torch.randn(5, 3, 3, 3), torch.rand(1, 1, 8, 8)
    spread = spread_filters(weight, bands)
    expected = functional.conv2d(grey.repeat(1, 3, 1, 1), weight)
    torch.testing.assert_close(functional.conv2d(grey.repeat(1, bands, 1, 1), spread), expected)
    assert spread.abs().sum((0, 2, 3)).all()


@pytest.mark.parametrize(
    "backbone",
    [
        "{NAME: resnet18}",
        "{NAME: resnet18, ARGS: {input_format: BGR}}",
        "{NAME: timm, ARGS: {name: test_vit, img_size: 32}}",
        "{NAME: timm, ARGS: {name: mobileone_s0}}",  # whose stem has two branches
    ],
)
def test_weights_for_colours_load_into_a_backbone_for_bands(backbone):
    colour, images = start("MODEL.BACKBONE", backbone, "SEED", 5), torch.randn(2, 3, 32, 32)
    torch.save(colour.state_dict(), "colour.pth")
    for key in ("MODEL.BACKBONE.WEIGHTS", "MODEL.WEIGHTS"):
        model = start("MODEL.BACKBONE", backbone, key, "colour.pth", *with_bands(5))
        expected = colour.backbone(images)
        assert (model.backbone(repeated(images, 5)) - expected).norm() < 1e-4 * expected.norm()


def test_weights_for_bands_load_as_they_are():
    torch.save((trained := start("SEED", 5, *with_bands(5))).state_dict(), "bands.pth")
    model = start("MODEL.BACKBONE.WEIGHTS", "bands.pth", *with_bands(5))
    assert torch.equal(model.backbone.conv1.weight, trained.backbone.conv1.weight)


@pytest.mark.parametrize(("bands", "stages", "learns"), [(6, 2, True), (3, 2, False), (6, 5, False)])
def test_an_adapted_stem_learns_unless_the_whole_backbone_is_frozen(bands, stages, learns):
    backbone = start("MODEL.BACKBONE.FREEZE_AT", stages, *with_bands(bands)).backbone
    assert (backbone.conv1.weight.requires_grad, backbone.layer1[0].conv1.weight.requires_grad) == (learns, False)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_detectors_take_bands(family, tmp_path):
    own = settings(write_checkpoint(tmp_path / family, family))
    colour, model = (
        construct_model(config(*own, *more), Vocabulary(list(NAMES))).eval() for more in ((), with_bands(4))
    )
    images = torch.randn(1, 3, SIDE, SIDE)
    (expected,) = colour(ImageBatch(images, [(SIDE, SIDE)]))
    (found,) = model(ImageBatch(repeated(images, 4), [(SIDE, SIDE)]))
    torch.testing.assert_close(found["scores"], expected["scores"], atol=1e-4, rtol=0)
    assert next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)).weight.requires_grad
