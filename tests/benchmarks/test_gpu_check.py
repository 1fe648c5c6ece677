"""A rehearsal of `make gpu-check`, on the simulated GPU."""

import json
import os

import pytest

from benchmarks import runs
from benchmarks.speed import gpu_check
from benchmarks.speed.comparison import page
from benchmarks.speed.gpu.timing import kernel_milliseconds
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
    parts = ("test-kernels", "mask_rcnn-2-compiled", "coco_r18")
    command = ("-m", "benchmarks", "gpu_check", *parts, "--tests", "tests/gpu/test_simulated_cuda.py")
    result = python(*command, env=env, timeout=900)
    assert result.returncode == 0, result.stdout
    assert "5 passed, 0 failed" in result.stdout
    names = ("Plain loop", "Visionrig, compiled", "Visionrig", "Plain loop, tuned")
    assert [result.stdout.count(f"| {name} |") for name in names] == [2, 1, 1, 1]
    assert result.stdout.index("and its kernels") < result.stdout.index("coco_r18:")  # printed as it is measured
    assert [file.exists() and file.read_bytes() for file in stored] == before


def test_no_benchmark_can_store_figures_from_the_simulated_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "simulated GPU")
    with pytest.raises(SystemExit, match="no measurement"):
        runs.write_record(tmp_path / "record.json", {})
    assert not (tmp_path / "record.json").exists()


def test_parts_are_stored_as_they_end_and_outlast_one_that_fails(monkeypatch, tmp_path, capsys):
    def measure(part):
        if getattr(part, "recipe", "").startswith("retinanet"):
            raise RuntimeError("out of memory")
        return {"seconds": 1, "met": True}

    def stored_after(*parts, gpu):
        monkeypatch.setattr("torch.cuda.get_device_name", lambda: gpu)
        monkeypatch.setattr("sys.argv", ["gpu_check", *parts])
        return gpu_check.main(), list(json.loads(page.GPU_RECORD.read_text())["parts"])

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(gpu_check, "_measure", measure)
    monkeypatch.setattr(page, "GPU_RECORD", tmp_path / "record.json")
    monkeypatch.setattr(page, "write", lambda: None)
    assert stored_after("retinanet-2", "coco_r18", gpu="one") == (1, ["coco_r18"])
    assert "retinanet-2 failed: out of memory" in capsys.readouterr().out
    assert stored_after("test-kernels", gpu="one") == (0, ["test-kernels", "coco_r18"])
    assert stored_after("test-runs", gpu="another") == (0, ["test-runs"])


def test_kernel_time_leaves_out_the_host_and_copies(tmp_path):
    durations = [("kernel", 1500), ("cpu_op", 9000), ("gpu_memcpy", 700), ("gpu_user_annotation", 80), ("kernel", 500)]
    events = [{"cat": category, "dur": duration} for category, duration in durations]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [*events, {"ph": "M"}]}))
    assert kernel_milliseconds(trace) == 2
