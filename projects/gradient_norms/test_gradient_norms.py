import json
from pathlib import Path

import pytest
import torch

import framework as vr


def run(folder, steps):
    """Plain SGD at a rate of 1, so that a step's gradient is the change in the weights."""
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    data = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [28, 28]}}], "TEST": []}
    solver = {"OPTIMIZER": "sgd", "BASE_LR": 1, "MAX_ITER": steps, "PRECISION": "fp32"}
    cfg.merge_from_list(["DATASETS", data, "SOLVER", solver, "LOG_INTERVAL", 1, "OUTPUT_DIR", str(folder)])
    vr.train(cfg)
    return torch.load(folder / "model_final.pth")["model"]


def test_the_norms_are_those_of_the_update_and_the_peak_outlasts_a_resume(tmp_path):
    before, after = run(tmp_path, 3), run(tmp_path, 4)
    *earlier, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    moved = {name: (after[name] - before[name]).norm().item() for name in after}
    assert {name: last[f"grad_norm/{name}"] for name in moved} == pytest.approx(moved, rel=1e-3, abs=1e-5)
    assert last["grad_norm/(total)"] == pytest.approx(torch.tensor([*moved.values()]).norm().item(), rel=1e-3)
    assert last["grad_norm/(peak)"] == max(line["grad_norm/(total)"] for line in earlier) > last["grad_norm/(total)"]
