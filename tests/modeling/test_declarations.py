"""A plugin declares what the built-in backbones and heads declare, by the same options."""

import pytest
from torch import nn

from framework import BACKBONES, HEADS, UserError, build_model
from framework.weights.pixel_statistics import adopt_pixel_statistics
from tests.runs import config

MINE = ("MODEL.BACKBONE", {"NAME": "mine", "WEIGHTS": "", "FREEZE_AT": 1})


def one_layer(level: int = 10):
    return nn.Conv2d(3, 4, 3)


def test_a_backbone_declares_its_pixel_statistics():
    BACKBONES.register("mine", pixel_statistics=lambda args, weights: ([args["level"]] * 3, (2, 3, 4)))(one_layer)
    adopt_pixel_statistics(cfg := config("coco_r18", *MINE, "MODEL.BACKBONE.ARGS.level", 7))
    assert (cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD) == ([7, 7, 7], [2, 3, 4])


@pytest.mark.parametrize(("declared", "warns"), [(None, False), (True, False), (False, True), (lambda _: False, True)])
def test_a_backbone_declares_whether_it_loads_weights(caplog, declared, warns):
    BACKBONES.register("mine", loads_weights=declared)(one_layer)
    build_model(config("coco_r18", *MINE), ["a"])
    assert ("frozen at random values" in caplog.text) == warns


@pytest.mark.parametrize(("key", "message"), [("FCOS_HEAD", "ARGS.level is odd"), ("RETINANET_HEAD", "is for MODEL")])
def test_a_head_declares_its_part_and_checks_its_arguments(key, message):
    def check(name, value):
        if value % 2:
            raise ValueError("is odd.")

    HEADS.register("mine", part="FCOS_HEAD", check_arg=check)(one_layer)
    head = (f"MODEL.{key}", {"NAME": "mine", "ARGS": {"level": 3}})
    with pytest.raises(UserError, match=message):
        build_model(config("fcos_r18_small", "MODEL.NAME", key.removesuffix("_HEAD").lower(), *head), ["a"])
