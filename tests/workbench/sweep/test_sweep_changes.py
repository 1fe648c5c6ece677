"""A sweep that is repeated after its runs, its grid or its files have changed. Its runs train in this process."""

import csv
import json
import shutil
from pathlib import Path
from typing import Annotated

import pytest
import torch

from framework import DATASETS, HOOKS, MODELS, Hook, Supplied, Validator, train
from framework.workbench.sweep.pool import Pool
from framework.workbench.sweep.record import Trial
from framework.workbench.sweep.study import Study
from tests.digits import command, contents, write_digits
from tests.releases import check_out, run_release
from tests.runs import TOY, results

GRID = ("sweep", "--config", TOY, "--output", "out", "SOLVER.MAX_ITER", 2)


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """The names of the runs that were trained."""
    names = []

    def run(self, jobs, most):
        for job in jobs:
            names.append(job.name)
            train(job.config())
            job.end("")

    monkeypatch.setattr(Pool, "run", run)
    return names


def summary():
    return json.loads(Path("out/summary.json").read_text())


def seeds_in(table):
    with open(table, newline="") as file:
        return {row["setting"]: int(float(row["seeds"])) for row in csv.DictReader(file)}


@pytest.mark.parametrize("extended", [0, 2])
def test_an_extended_seed_is_neither_averaged_nor_touched(extended, trained, capsys):
    assert command(*GRID, "--seeds", 3) == 0
    run, others = f"toy/seed_{extended}", [f"toy/seed_{seed}" for seed in range(3) if seed != extended]
    assert command("train", "--config", f"out/{run}/config.yaml", "SOLVER.MAX_ITER", 4) == 0
    assert command("report", "out", "--output", "table.csv") == 0
    before = contents(f"out/{run}")

    assert command(*GRID, "--seeds", 3) == 0
    assert f"{run} is left out of the mean, since its SOLVER.MAX_ITER is 4, and not 2." in capsys.readouterr().out
    (entry,) = summary()
    assert (entry["runs"], entry["left_out"]) == (others, {run: "different"})
    assert entry["mean"]["loss"] == pytest.approx(sum(results(f"out/{each}")["loss"] for each in others) / 2)
    for table in ("table.csv", "out/table.csv"):
        assert (seeds_in(table)[f"toy (seed_{extended})"], sorted(seeds_in(table).values())) == (1, [1, 2])
    assert (contents(f"out/{run}"), len(trained)) == (before, 3)

    shutil.move(f"out/{run}", "longer")
    assert command(*GRID, "--seeds", 3) == 0
    assert (trained[3:], seeds_in("out/table.csv")) == ([run], {"toy": 3})


def test_seeds_that_other_code_trained_are_not_averaged():
    shutil.copy(Path(__file__).with_name("sweep_plugin.py"), "mine.py")
    grid = (*GRID, "PLUGINS", f"[{TOY.with_name('toy_plugin.py')}, mine.py]")
    assert command(*grid) == 0
    Path("mine.py").write_text(Path("mine.py").read_text() + "# edited")
    assert command(*grid, "--seeds", 2) == 0
    assert summary()[0]["left_out"] == {"toy/seed_1": "different"}
    assert seeds_in("out/table.csv") == {"toy (seed_0)": 1, "toy (seed_1)": 1}


def test_seeds_that_each_draw_their_own_split_are_one_setting():
    @DATASETS.register("drawn")
    def drawn():
        return DATASETS.get("toy")(seed=int(torch.randint(10**6, ())))

    assert command(*GRID, "--seeds", 2, "DATASETS.TRAIN", "drawn", "DATASETS.TEST", "drawn") == 0
    assert (summary()[0]["left_out"], seeds_in("out/table.csv")) == ({}, {"toy": 2})


def test_other_starting_weights_at_the_same_path_are_refused(capsys):
    for status in (0, 2):
        torch.save(MODELS.get("toy_net")(3).state_dict(), "start.pth")
        assert command(*GRID, "MODEL.WEIGHTS", "start.pth") == status
    assert "what MODEL.WEIGHTS stands for differs" in capsys.readouterr().err


def test_a_narrower_grid_hides_no_finished_run():
    assert command(*GRID, "--seeds", 2, "--set", "SOLVER.BASE_LR=0.01,0.02") == 0
    assert command(*GRID, "--set", "SOLVER.BASE_LR=0.02") == 0
    assert command("report", "out", "--output", "table.csv") == 0
    for table in ("table.csv", "out/table.csv"):
        assert list(seeds_in(table).items()) == [("BASE_LR=0.02", 2), ("BASE_LR=0.01", 2)]
    assert command("report", "out/BASE_LR=0.01", "--output", "table.csv") == 0
    assert seeds_in("table.csv") == {"BASE_LR=0.01": 2}


@pytest.mark.parametrize("has_digests", [True, False])
def test_an_edited_table_stays_and_the_new_one_goes_beside_it(has_digests):
    assert command(*GRID) == 0
    for file in () if has_digests else Path("out").glob(".*.sha256"):  # as the release left it
        file.unlink()
    table = Path("out/table.tex")
    table.write_text(edited := table.read_text().replace("toy", "Ours"))
    for count in (2, 3):
        assert command(*GRID, "--seeds", count) == 0
    assert (table.read_text(), seeds_in("out/table.csv")) == (edited, {"toy": 3})
    assert [file.name for file in Path("out").glob("table_new_*")] == ["table_new_1.tex"]
    assert "toy & 3 &" in Path("out/table_new_1.tex").read_text()


RELEASED_SWEEP = """
import sys
import framework
from framework.cli import main
from framework.workbench.sweep.pool import Pool

Pool.run = lambda self, jobs, most: [(framework.train(job.config()), job.end("")) for job in jobs]
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.git
@pytest.mark.parametrize("is_split_anew", [False, True])
def test_a_released_sweep_gets_a_further_seed_and_new_tables(is_split_anew, trained):
    release = check_out("0da0089")
    write_digits("digits/train")
    write_digits("digits/val", seed=0 if is_split_anew else 1)  # a copy of the training split is no longer scored on
    grid = ("sweep", "--config", "mnist_cnn", "--data", "digits", "--output", "out", "SOLVER.MAX_ITER", 2)
    grid += ("DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu")
    run_release(release, RELEASED_SWEEP, *grid, "--seeds", 2)
    assert command(*grid, "--seeds", 3) == 0
    assert (trained, list(seeds_in("out/table.csv").values())) == (
        ["mnist_cnn/seed_2"],
        [2, 1] if is_split_anew else [3],
    )
    assert not list(Path("out").glob("table_*"))


def test_a_search_compares_trials_at_equal_images_and_continues_one_that_was_stopped_at_equal_steps(capsys):
    @HOOKS.register("learns_by_the_image")
    class LearnsByTheImage(Hook):
        """Scores the images that it has seen, and a little more for a small batch."""

        def __init__(self, validator: Annotated[Validator, Supplied()]):
            def score(runner):
                batch = runner.cfg.SOLVER.IMS_PER_BATCH
                return {"seen": runner.steps_done * batch + 1 / batch}

            validator.add_results(score, {"seen": "max"})

    search = ("sweep", "--config", TOY, "--output", "out", "--search", "search.yaml", "HOOKS", "learns_by_the_image")
    search += ("TEST.BEST_METRIC", "seen", "TEST.EVAL_PERIOD", 1, "SOLVER.MAX_EPOCHS", 1)
    for sizes in ([7], [7, 3]):
        Path("search.yaml").write_text(f"RANDOM_TRIALS: 1\nSPACE: {{SOLVER.IMS_PER_BATCH: {sizes}}}")
        assert command(*search) == 0
    wanted = [("IMS_PER_BATCH=3", {}), ("IMS_PER_BATCH=7", {})]
    assert [(entry["label"], entry["left_out"]) for entry in summary()] == wanted

    record = json.loads(Path("out/.sweep.json").read_text())
    record["trials"] = [{key: each[key] for key in ("values", "state", "scores")} for each in record["trials"]]
    record["trials"][1] |= {"state": "stopped", "scores": record["trials"][1]["scores"][:1]}
    record["settings"][1]["finished"] = []
    Path("out/.sweep.json").write_text(json.dumps(record))
    assert command(*search) == 0
    assert "At equal images, it goes on." in capsys.readouterr().out
    assert [(entry["label"], entry["left_out"]) for entry in summary()] == wanted


@pytest.mark.parametrize(
    ("score", "images", "total_images", "is_poor"),
    [
        (5, 50, 300, False),  # nothing to compare it with yet
        (19, 200, 300, True),
        (20, 250, 300, False),
        (20, 200, 200, False),
        (15, 300, 900, False),  # a third of its way, so it need not yet beat the other's end
        (9, 300, 900, True),
        (float("nan"), 100, 300, True),
    ],
)
def test_a_trial_is_poor_only_against_what_another_had_by_then(score, images, total_images, is_poor):
    finished = Trial({"a": "x"}, "finished", [10, 20, 30], [100, 200, 300], 300)
    trial = Trial({"a": "y"}, "running", [score], [images], total_images)
    assert Study({"a": ["x", "y"]}, random_trials=1, seed=0).is_poor(trial, [finished, trial]) == is_poor
