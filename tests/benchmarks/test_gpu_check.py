"""A rehearsal of `make gpu-check`, on the simulated GPU."""

import os

import pytest

from benchmarks import runs
from benchmarks.speed.comparison import page
from tests import simulated_cuda
from tests.runs import REPOSITORY, python


@pytest.mark.slow
def test_it_times_every_contender_with_no_network_and_stores_nothing(tmp_path):
    if reason := simulated_cuda.misfit():
        pytest.skip(reason)
    stored = [page.GPU_RECORD, REPOSITORY / "docs" / "performance.md"]
    before = [file.exists() and file.read_bytes() for file in stored]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    env = simulated_cuda.environment(1) | offline
    env["PYTHONPATH"] += os.pathsep + str(REPOSITORY)
    command = ("-m", "benchmarks", "gpu_check", "tests/gpu/test_simulated_cuda.py")
    result = python(*command, env=env, timeout=900)
    assert result.returncode == 0, result.stdout
    assert "5 passed, 0 failed" in result.stdout
    assert [result.stdout.count(f"| {name} |") for name in ("Visionrig", "Plain loop", "Plain loop, tuned")] == [2] * 3
    assert [file.exists() and file.read_bytes() for file in stored] == before


def test_no_benchmark_can_store_figures_from_the_simulated_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "simulated GPU")
    with pytest.raises(SystemExit, match="no measurement"):
        runs.write_record(tmp_path / "record.json", {})
    assert not (tmp_path / "record.json").exists()
