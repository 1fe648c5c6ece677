"""Real processes, killed by SIGKILL. benchmarks/reliability/kills.py does the same many more times, on real data."""

import pytest

from benchmarks.reliability.kills import differences, disturbed_run
from framework import train
from tests.runs import BLOCKS, NOISY, TOY, train_net

DETECTOR = ("MODEL.NAME", "mask_rcnn", "MODEL.ARGS", "{proposals: [20, 10], regions_per_image: 16}")


@pytest.mark.slow
@pytest.mark.parametrize("num_procs", [1, 2])
@pytest.mark.parametrize("task", ["classifier", "detector"])
def test_a_killed_run_ends_bit_for_bit_as_an_undisturbed_one(blocks, task, num_procs, tmp_path):
    if task == "classifier":
        arguments, steps = ["--config", TOY, *NOISY, "INPUT.TRAIN_TRANSFORMS", "[toy_flip, color_jitter]"], 150
    else:
        arguments, steps = ["--config", BLOCKS, *DETECTOR, "SOLVER.CHECKPOINT_PERIOD", 2, "TEST.EVAL_PERIOD", 9], 18
    arguments += ["--num-procs", num_procs]
    train_net(*arguments, "SOLVER.MAX_ITER", steps, "DATALOADER.NUM_WORKERS", num_procs, "OUTPUT_DIR", "undisturbed")
    assert disturbed_run(arguments, tmp_path / "killed", steps, kills=2, seed=num_procs)["kills"] == 2
    assert differences(tmp_path / "killed", tmp_path / "undisturbed") == []


def test_the_comparison_tells_two_runs_apart(toy, tmp_path):
    for seed in range(2):
        train(toy("SEED", seed, "OUTPUT_DIR", seed))
    assert {"model_final.pth: head.bias", "metrics.jsonl", "tensorboard"} <= {
        *differences(tmp_path / "0", tmp_path / "1")
    }
