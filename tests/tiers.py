"""The two tiers of tests: which are `slow`, and keeping the quick ones from launching or downloading anything."""

import importlib.util
import os
import shutil

import huggingface_hub.constants
import pytest
import torch

from tests import simulated_cuda

# A test with one of these markers is slow too.
_ALWAYS_SLOW = ("apex", "chromium", "compiler", "cuda", "ffmpeg", "mpi", "netns", "real_data")

_is_quick = False


def require_slow_marker():
    """For the helpers that launch a process."""
    if _is_quick:
        pytest.fail("This test launches a process, so mark it `slow`.")


def pytest_configure():
    if os.environ.get(simulated_cuda.COUNT_VARIABLE) and (reason := simulated_cuda.misfit()):
        raise pytest.UsageError(f"{simulated_cuda.COUNT_VARIABLE} is set, but {reason}.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.get_closest_marker, _ALWAYS_SLOW)):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    global _is_quick
    _is_quick = not item.get_closest_marker("slow")
    for marker in item.iter_markers():
        if reason := _lacking(marker.name):
            pytest.skip(reason)
    if item.get_closest_marker("compiler") and simulated_cuda.is_active():
        pytest.skip("needs a real GPU: the simulated one has no torch.compile")


def _lacking(marker):
    """Returns why a test with this marker cannot run here, if it cannot."""
    if marker == "cuda" and not torch.cuda.is_available():
        return "needs an NVIDIA GPU, or SIMULATED_GPUS=3"
    if marker == "apex" and not importlib.util.find_spec("amp_C"):
        return "needs NVIDIA's apex, built for CUDA"
    if marker == "mpi" and not shutil.which("mpirun"):
        return "needs Open MPI's mpirun"
    if marker == "chromium" and not shutil.which("chromium"):
        return "needs the Chromium browser, as `chromium`"
    if marker == "ffmpeg" and not shutil.which("ffmpeg"):
        return "needs the ffmpeg program"
    if marker == "netns" and not (shutil.which("ip") and os.geteuid() == 0):
        return "needs root and iproute2, to make network namespaces"
    if marker == "real_data" and not os.environ.get("VISIONRIG_TEST_DATA"):
        return "needs VISIONRIG_TEST_DATA: a folder with COCO in coco/"
    return None


@pytest.fixture(autouse=True)
def _without_the_hub_if_quick(monkeypatch, tmp_path):
    """Its cache too, or a test that downloads would pass on a machine that has run it before."""
    if _is_quick:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
