"""`sweep --folds`."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import train
from framework.workbench.sweep.pool import Pool
from tests.digits import command, write_digits
from tests.runs import TOY, final_weights, results
from tests.warm_start import visionrig

DIGITS = ("--config", "mnist_cnn", "--data", "digits", "SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 8)
DIGITS += ("DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "TEST.BEST_METRIC", "loss")


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that were trained, in this process."""
    names = []

    def run(self, jobs, most):
        for job in jobs:
            names.append(job.name)
            train(job.config())
            job.end("")

    monkeypatch.setattr(Pool, "run", run)
    write_digits(count=6)
    return names


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def held_out(run):
    split = torch.load(Path("out", run, "model_final.pth"), weights_only=True)["split"]
    return set(np.frombuffer(bytes.fromhex(split["held_out"]), "<i8").tolist())


def test_every_setting_and_seed_has_the_same_folds_and_a_repeat_trains_only_what_is_missing(trained, capsys):
    grid = ("sweep", *DIGITS, "--output", "out", "--folds", 3, "--set", "SOLVER.BASE_LR=0.001,0.01")
    assert command(*grid) == 0
    assert trained == [f"BASE_LR={rate}/seed_0_fold_{fold}" for fold in range(3) for rate in (0.001, 0.01)]
    assert "over 3 folds" in capsys.readouterr().out
    assert "Nadeau and Bengio" in Path("out/table.md").read_text(encoding="utf-8")

    trained.clear()
    shutil.rmtree("out/BASE_LR=0.01/seed_0_fold_1")
    assert command(*grid[:-1], "SOLVER.BASE_LR=0.01", "--seeds", 2) == 0
    assert trained == [f"BASE_LR=0.01/seed_{seed}_fold_{fold}" for seed, fold in ((0, 1), (1, 0), (1, 1), (1, 2))]
    (entry,) = summary()
    parts = [held_out(f"BASE_LR=0.001/seed_0_fold_{fold}") for fold in range(3)]
    assert list(map(held_out, entry["runs"])) == parts * 2
    assert [*map(len, parts), len(set().union(*parts))] == [6, 6, 6, 18]
    by_fold = np.reshape([results(f"out/{run}")["loss"] for run in entry["runs"]], (2, 3)).mean(0)
    assert (entry["mean"]["loss"], entry["std"]["loss"]) == pytest.approx((by_fold.mean(), by_fold.std(ddof=1)))
    printed = capsys.readouterr().out  # the report still has the setting that this grid lacks
    assert "over 3 folds (6 runs)" in printed
    assert "BASE_LR=0.01 " in printed.splitlines()[-2]

    assert command(*grid, "--folds", 2) == 2
    assert "DATASETS.FOLDS was 3, and is now 2" in capsys.readouterr().err


def test_a_search_goes_by_the_first_fold_and_trains_the_best_on_all(trained):
    pytest.importorskip("optuna")
    Path("search.yaml").write_text("TRIALS: 2\nSPACE:\n  SOLVER.BASE_LR: [0.001, 0.01]")
    assert command("sweep", *DIGITS, "--output", "out", "--folds", 2, "--search", "search.yaml") == 0
    assert [[Path(run).name for run in each["runs"]] for each in summary()] == [
        ["seed_0_fold_0", "seed_0_fold_1"],
        ["seed_0_fold_0"],
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*DIGITS, "--folds", 1), "--folds is from 2"),
        ((*DIGITS, "--folds", 19), "too few different images for 19 folds"),
        ((*DIGITS, "--folds", 200, "--seeds", 100), "That grid has 20,000 runs"),
        ((*DIGITS, "--set", "DATASETS.FOLD=0,1"), "Give --folds K"),
        ((*DIGITS, "--set", "DATASETS.FOLDS=2,3"), "Give --folds K"),
        ((*DIGITS, "DATASETS", "{FOLDS: 3}"), "as --folds K"),
        (("--config", TOY, "--folds", 2), "needs a test set with `split: val`"),
    ],
)
def test_a_mistake_is_refused_before_any_run(trained, capsys, words, message):
    assert command("sweep", "--output", "out", *words) == 2
    assert message in capsys.readouterr().err
    assert not trained


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_weights_and_summary_of_an_undisturbed_one():
    write_digits(count=6)
    plugin = Path(__file__).with_name("sweep_plugin.py")
    grid = ("sweep", *DIGITS, "SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 2, "PLUGINS", plugin)
    grid += ("HOOKS", "[notes_start, ends_sweep]", "--folds", 2)
    assert visionrig(*grid, "--output", "calm").returncode == 0
    Path("starts").unlink()
    Path("plot").write_text(json.dumps({2: (3, "kill_all")}))
    assert [visionrig(*grid, "--output", "out").returncode for _ in range(2)] == [-signal.SIGKILL, 0]
    starts = [json.loads(line) for line in Path("starts").read_text().splitlines()]
    assert [(each["run"][-6:], each["step"]) for each in starts] == [("fold_0", 0), ("fold_1", 0), ("fold_1", 2)]
    assert summary() == summary("calm")
    for run in summary()[0]["runs"]:
        torch.testing.assert_close(final_weights(f"out/{run}"), final_weights(f"calm/{run}"), rtol=0, atol=0)
