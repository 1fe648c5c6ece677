from pathlib import Path

import pytest
import yaml

from framework import UserError, get_cfg
from framework.config.node import stored_cfg
from tests.runs import REPOSITORY, config

RELEASED = REPOSITORY / "tests" / "registry" / "released_mnist_cnn.yaml"


@pytest.mark.parametrize(("winograd", "kernels"), [(True, True), (False, ["roi_align"])])
def test_the_winograd_key_of_a_file_or_a_stored_config_switches_that_kernel_alone(winograd, kernels):
    Path("a.yaml").write_text(f"MODEL: {{WINOGRAD: {winograd}}}")
    Path("b.yaml").write_text(f"MODEL.WINOGRAD: {winograd}")
    for cfg in (config("a.yaml"), config("b.yaml"), stored_cfg({"MODEL": {"WINOGRAD": winograd}})):
        assert cfg.to_dict()["MODEL"]["CPU_KERNELS"] == kernels
        assert "WINOGRAD" not in cfg.MODEL


def test_it_adds_to_the_kernels_that_are_on():
    Path("a.yaml").write_text("MODEL: {CPU_KERNELS: false, WINOGRAD: true}")
    assert config("a.yaml").MODEL.CPU_KERNELS == ["winograd"]


def test_it_is_no_key_on_the_command_line_or_in_python():
    with pytest.raises(UserError, match="WINOGRAD is not a key"):
        config("coco_r18", "MODEL.WINOGRAD", "false")
    with pytest.raises(UserError, match="WINOGRAD is not a key"):
        get_cfg().MODEL.WINOGRAD = False


@pytest.mark.parametrize(("key", "value"), [("MODEL.WINOGRAD", "often"), ("MODEL.CPU_KERNELS", "[fft]")])
def test_a_wrong_value_is_reported_under_the_key_that_was_written(key, value):
    Path("a.yaml").write_text(f"{key}: {value}")
    with pytest.raises(UserError, match=key):
        config("a.yaml")


def test_a_released_classifiers_config_loses_detections_keys_unless_it_set_one():
    stored = yaml.safe_load(RELEASED.read_text())
    assert [*config(RELEASED).plugin_keys(), *stored_cfg(stored).plugin_keys()] == []
    stored["MODEL"]["NECK"]["ARGS"] = {"channels": 8}
    assert stored_cfg(stored).MODEL.NECK.ARGS == {"channels": 8}


def test_its_defaults_still_override_what_a_base_has_set():
    Path("b.yaml").write_text("MODEL: {MASK_ON: true}")
    Path("c.yaml").write_text(f"_BASE_: [b.yaml, {RELEASED}]\n")
    assert config("c.yaml").MODEL.MASK_ON is None
