from pathlib import Path

import pytest

from framework import UserError, get_cfg
from framework.config.node import stored_cfg
from tests.runs import config


@pytest.mark.parametrize(("winograd", "kernels"), [(True, True), (False, ["roi_align"])])
def test_the_released_winograd_key_switches_that_kernel_alone_wherever_it_is_set(winograd, kernels):
    Path("a.yaml").write_text(f"MODEL: {{WINOGRAD: {winograd}}}")
    in_python = get_cfg()
    in_python.MODEL.WINOGRAD = winograd
    stored = stored_cfg({"MODEL": {"WINOGRAD": winograd}})
    for cfg in (config("a.yaml"), config("coco_r18", "MODEL.WINOGRAD", str(winograd).lower()), in_python, stored):
        assert cfg.to_dict()["MODEL"]["CPU_KERNELS"] == kernels
        assert "WINOGRAD" not in cfg.MODEL


def test_it_adds_to_the_kernels_that_are_on():
    assert config("coco_r18", "MODEL.CPU_KERNELS", "false", "MODEL.WINOGRAD", "true").MODEL.CPU_KERNELS == ["winograd"]


@pytest.mark.parametrize(("key", "value"), [("MODEL.WINOGRAD", "often"), ("MODEL.CPU_KERNELS", "[fft]")])
def test_a_wrong_value_is_reported_under_the_key_that_was_typed(key, value):
    with pytest.raises(UserError, match=key):
        config("coco_r18", key, value)
