"""The simulated device finds the mistakes that the other tests rely on it to find."""

import os

import pytest
import torch

from tests import simulated_cuda
from tests.runs import python


@pytest.fixture
def hazards(hazard_file):
    if not simulated_cuda.is_active():
        pytest.skip("is about the simulated GPU")
    yield hazard_file.read_text
    hazard_file.write_text("")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("waits", "records", "expected"), [(False, True, "no wait"), (True, False, "no record_stream"), (True, True, "")]
)
def test_a_tensor_that_crosses_streams_needs_a_wait_and_a_record(hazards, waits, records, expected):
    side, current = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        values = torch.ones(2, device="cuda")
    if waits:
        current.wait_stream(side)
    if records:
        values.record_stream(current)
    values.sum()
    del values
    assert expected in hazards() if expected else hazards() == ""


@pytest.mark.cuda
def test_mixed_devices_and_numpy_raise():
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()


@pytest.mark.cuda
def test_a_forked_child_that_frees_a_tensor_ends(hazards):
    values = torch.ones(2, device="cuda")
    values.record_stream(torch.cuda.Stream())
    if (child := os.fork()) == 0:
        del values
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 134


@pytest.mark.slow
def test_it_is_installed_in_a_new_interpreter():
    if reason := simulated_cuda.misfit():
        pytest.skip(reason)
    code = "import torch; print(torch.cuda.device_count(), torch.ones(2, device='cuda:3').sum().device)"
    assert python("-c", code, env=simulated_cuda.environment(4)).stdout == "4 cuda:3\n"


def test_asking_for_it_with_another_torch_fails_the_tests_and_does_not_skip_them(monkeypatch, pytestconfig):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu130")
    monkeypatch.setenv(simulated_cuda.COUNT_VARIABLE, "3")
    with pytest.raises(pytest.UsageError, match=r"not 2\.11\.0"):
        pytestconfig.pluginmanager.get_plugin("tests.tiers").pytest_configure()
