"""Which CPU kernels a run uses when the config leaves that open."""

import pytest
import torch

from framework import build_model, train
from framework.config.node import stored_cfg
from framework.modeling import cpu_kernels
from tests.runs import config


@pytest.fixture
def start_on(monkeypatch):
    """Calls a function as if on a CPU of some kind, and returns the kernels that were switched on."""

    def start(capability, function, cfg):
        used = []
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        for name in cpu_kernels.KERNELS:
            monkeypatch.setitem(cpu_kernels.KERNELS, name, lambda model, name=name: used.append(name))
        function(cfg)
        return used

    return start


@pytest.mark.parametrize(
    ("capability", "kernels"),
    [("AVX2", ["winograd", "roi_align"]), ("AVX512", ["roi_align"]), ("SVE256", ["roi_align"])],
)
def test_winograd_is_a_default_on_avx2_alone(toy, start_on, capability, kernels):
    cfg = toy("MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 1)
    assert start_on(capability, build_model, cfg) == start_on(capability, train, cfg) == kernels
    assert config("output/toy/config.yaml").to_dict()["MODEL"]["CPU_KERNELS"] == kernels
    assert torch.load("output/toy/model_final.pth")["config"]["MODEL"]["CPU_KERNELS"] == kernels


@pytest.mark.parametrize(("first", "second"), [("AVX2", "AVX512"), ("AVX512", "AVX2")])
def test_a_run_keeps_its_kernels_on_another_cpu_until_others_are_given(toy, start_on, first, second):
    words = ("MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER")
    assert start_on(first, train, toy(*words, 1)) == start_on(second, train, toy(*words, 2))
    assert start_on(second, train, toy(*words, 3, "MODEL.CPU_KERNELS", False)) == []


def test_a_run_that_stored_true_resumes_with_both_kernels(toy, start_on):
    words = ("MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER")
    train(toy(*words, 1, "MODEL.CPU_KERNELS", True))
    assert start_on("AVX512", train, toy(*words, 2)) == ["winograd", "roi_align"]
    assert stored_cfg({}).MODEL.CPU_KERNELS is True
