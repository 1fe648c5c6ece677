import pytest

from tests import simulated_cuda


@pytest.fixture
def quick_pooling(monkeypatch):
    """For whole runs on the simulated GPU, which would spend most of their time interpreting RoIAlign's kernel."""
    monkeypatch.setenv(simulated_cuda.QUICK_POOLING_VARIABLE, "1")
