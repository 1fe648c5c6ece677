import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import train
from framework.workbench.sweep import gpus
from framework.workbench.sweep.grid import folder_name, label_of, read_axes
from framework.workbench.sweep.record import Trial, lock_sweep
from framework.workbench.sweep.search_file import Range, read_search_file
from framework.workbench.sweep.study import Study
from tests import simulated_cuda
from tests.digits import command, contents, write_digits
from tests.runs import REPOSITORY, TOY, config, losses, python, results
from tests.warm_start import visionrig

PLUGIN = Path(__file__).with_name("sweep_plugin.py")
WATCHED = ("--config", TOY, "PLUGINS", PLUGIN, "HOOKS", "[notes_start, ends_sweep]", "SOLVER.MAX_ITER", 12)


def sweep(*arguments, status=0):
    result = visionrig("sweep", *arguments)
    assert result.returncode == status, result.stdout
    return result.stdout


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text(encoding="utf-8"))


def starts():
    """Returns those since it was last called."""
    lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
    Path("starts").unlink(missing_ok=True)
    return list(map(json.loads, lines))


@pytest.mark.slow
def test_killed_twice_and_signalled_once_it_ends_with_the_summary_of_an_undisturbed_sweep(toy):
    grid = (*WATCHED, "--seeds", 3, "--set", "SOLVER.BASE_LR=0.01,0.05")
    sweep(*grid, "--output", "calm")
    assert len({each["pid"] for each in starts()}) == 6

    Path("plot").write_text(json.dumps({2: (7, "kill_sweep"), 5: (11, "kill_all"), 7: (3, "terminate")}))
    for status in (-signal.SIGKILL, -signal.SIGKILL, 128 + signal.SIGTERM, 0):
        sweep(*grid, "--output", "out", status=status)
    assert [each["step"] for each in starts()] == [0, 0, 5, 0, 0, 10, 0, 4, 0]
    for name in ("summary.json", "table.tex"):
        assert Path("out", name).read_bytes() == Path("calm", name).read_bytes()

    entry = summary()[1]
    assert entry["settings"] == {"SOLVER.BASE_LR": 0.05}
    assert entry["runs"] == [f"BASE_LR=0.05/seed_{seed}" for seed in range(3)]
    alone = [train(toy("SEED", seed, "SOLVER.MAX_ITER", 12, "OUTPUT_DIR", seed))["loss"] for seed in range(3)]
    assert (entry["mean"]["loss"], entry["std"]["loss"]) == pytest.approx((np.mean(alone), np.std(alone, ddof=1)))
    assert len(set(alone)) == 3


@pytest.mark.slow
def test_a_wider_grid_runs_only_what_is_new_and_other_settings_data_or_code_are_refused(capsys):
    write_digits()
    shutil.copy(PLUGIN, "mine.py")
    shared = ("--config", "mnist_cnn", "--output", "out", "PLUGINS", "mine.py", "HOOKS", "notes_start")
    shared += ("SOLVER.MAX_ITER", 2, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "CHECKPOINT.DIR", "saved")
    sweep(*shared, "--data", "digits", "--set", "SOLVER.BASE_LR=0.01")
    assert [each["run"] for each in starts()] == ["BASE_LR=0.01/seed_0"]
    before = contents("out/BASE_LR=0.01/seed_0")

    # Another key, another spelling, another seed, and the data in another place.
    Path("digits").rename("moved")
    wider = (*shared, "--seeds", 2, "--set", "SOLVER.WARMUP_ITERS=0,1", "SOLVER.BASE_LR=1e-2", "LOG_INTERVAL", 1)
    sweep(*wider, "--data", "moved")
    new = "WARMUP_ITERS=1,BASE_LR=1e-2"
    assert [each["run"] for each in starts()] == [f"{new}/seed_0", "BASE_LR=0.01/seed_1", f"{new}/seed_1"]
    assert contents("out/BASE_LR=0.01/seed_0") == before
    assert [each["settings"] for each in summary()] == [
        {"SOLVER.WARMUP_ITERS": n, "SOLVER.BASE_LR": 0.01} for n in (0, 1)
    ]
    runs = [run for each in summary() for run in each["runs"]]
    assert all(list(Path("saved", run).glob("*.pth")) for run in runs)
    splits = [torch.load(Path("out", run, "model_final.pth"), weights_only=True)["split"] for run in runs]
    assert splits[0]["held_out"]
    assert splits == splits[:1] * 4

    before = contents("out")
    write_digits("other", seed=1)
    for change, message in (
        (("--data", "other"), "the images, labels or classes of its data differ"),
        (("--data", "moved", "SOLVER.WEIGHT_DECAY", 0.1), "SOLVER.WEIGHT_DECAY was None, and is now 0.1"),
        (("--data", "moved", "SOLVER.MAX_ITER", 3), "SOLVER.MAX_ITER was 2, and is now 3"),
    ):
        assert command("sweep", *wider, *change) == 2
        assert message in capsys.readouterr().err
    Path("mine.py").write_text(PLUGIN.read_text() + "# edited")
    assert command("sweep", *wider, "--data", "moved") == 2
    assert "These plugins have changed since the finished runs" in capsys.readouterr().err
    assert contents("out") == before

    assert command("report", f"out/{new}", "out", "--output", "table.csv") == 0
    assert capsys.readouterr().out.startswith("WARMUP_ITERS=1, BASE_LR=1e-2: top1 ")


@pytest.mark.slow
def test_a_failed_run_is_reported_the_rest_go_on_and_the_same_command_retries_it():
    hooks = "HOOKS=" + ",".join(
        f"{{NAME: sabotage, ARGS: {{how: {how}, step: 2, marker: {how}}}}}" for how in ("raise", "kill")
    )
    grid = ("--config", TOY, "--output", "out", "--seeds", 2, "SOLVER.MAX_ITER", 3, "--set", hooks)
    printed = sweep(*grid, status=1)
    assert "failed. ZeroDivisionError: planted" in printed
    assert "failed. It was killed by signal 9." in printed
    assert "2 of 4 runs failed" in printed
    for entry in summary():
        (run,) = entry["runs"]
        assert entry["left_out"] == {run.replace("seed_1", "seed_0"): "failed"}
        assert (entry["mean"]["loss"], entry["std"]["loss"]) == (results(f"out/{run}")["loss"], None)
    assert "Runs left: 2 of 4" in sweep(*grid)
    assert [len(entry["runs"]) for entry in summary()] == [2, 2]


@pytest.mark.slow
def test_runs_in_new_interpreters_go_side_by_side_and_share_out_the_cores():
    arguments = ("--config", TOY, "--output", "out", "--seeds", 2, "--jobs", 2, "SEED", 5, "SOLVER.MAX_ITER", 2)
    hooks = ("PLUGINS", PLUGIN, "HOOKS", "{NAME: notes_start, ARGS: {meet: 2}}")
    assert command("sweep", *arguments, *hooks) == 0
    assert summary()[0]["runs"] == ["toy/seed_5", "toy/seed_6"]
    assert max(each["cores"] for each in starts()) <= max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.slow
def test_a_run_may_have_several_processes(toy):
    sweep("--config", TOY, "--output", "out", "--num-procs", 2, "SOLVER.MAX_ITER", 3, "HOOKS", "own_tally")
    train(toy("SOLVER.MAX_ITER", 3))
    assert losses("out/toy/seed_0") == pytest.approx(losses(), abs=1e-5)
    assert Path("tally_1").exists()


def with_nvidia_smi(monkeypatch, *rows):
    """A stand-in that lists these GPUs, each as its memory in use out of 1000, and its load."""
    Path("bin").mkdir()
    listing = "\n".join(f"{number}, GPU-{number}abc, {used}, 1000, {load}" for number, (used, load) in enumerate(rows))
    Path("bin/nvidia-smi").write_text(f"#!{sys.executable}\nprint({listing!r})")
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")


def test_a_gpu_is_busy_by_its_memory_or_its_load_under_its_number_or_its_uuid(monkeypatch):
    with_nvidia_smi(monkeypatch, (50, 3), (900, 0), (10, 95), ("[N/A]", "[N/A]"))
    assert gpus.busy_gpus(["0", "1", "2", "3"]) == {"1", "2"}
    assert gpus.busy_gpus(["GPU-0a", "GPU-1a", "MIG-1"]) == {"GPU-1a"}


@pytest.mark.cuda
def test_runs_go_side_by_side_on_the_gpus_that_are_free(monkeypatch):
    if torch.cuda.device_count() != 3:
        pytest.skip("needs three GPUs")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with_nvidia_smi(monkeypatch, (0, 0), (900, 100), (0, 0))
    hooks = ("PLUGINS", PLUGIN, "HOOKS", "{NAME: notes_start, ARGS: {meet: 2}}")
    arguments = ("--config", TOY, "--output", "out", "--seeds", 3, "MODEL.DEVICE", "auto", "SOLVER.MAX_ITER", 1)
    run = visionrig if simulated_cuda.is_active() else partial(python, "-m", "framework")
    result = run("sweep", *arguments, *hooks)
    assert result.returncode == 0, result.stdout
    used = [each["gpus"] for each in starts()]
    assert (sorted(used[:2]), len(used), set(used)) == (["0", "2"], 3, {"0", "2"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "SOLVER.BASE_RL=1,2"], "Did you mean SOLVER.BASE_LR"),
        (["--set", "SOLVER.BASE_LR=0.1,fast"], "With BASE_LR=fast: SOLVER.BASE_LR: expected a number"),
        (["--set", "SOLVER.OPTIMIZER=sgd,adan"], "With OPTIMIZER=adan:"),
        (["--set", "MODEL.ARGS.dropout=0", "MODEL.ARGS.width=1,2"], "is not an argument of the model"),
        (["--set", "MODEL.WEIGHTS=null,gone.pth"], "gone.pth"),
        (["--set", "MODEL.DEVICE=cpu,gpu"], "Give auto, cpu, cuda"),
        (["--set", "SOLVER.BASE_LR=0.1,", "0.2"], "Leave no space after a comma"),
        (["--set", "SOLVER.BASE_LR", "0.1,0.2"], "--set takes KEY=A,B"),
        (["--set", "INPUT.SIZE=[32,32"], "its brackets do not match"),
        (["--set", "SEED=1", "--set", "SEED=2"], "has SEED twice"),
        (["--set", "SEED=1,2", "--seeds", "2"], "Keep one"),
        (["--set", "TF32=true,false", "--seeds", "6000"], "12,000 runs, and the limit is 10,000"),
        (["--seeds", "0"], "--seeds is from 1"),
        (["OUTPUT_DIR", "elsewhere"], "gives each run its OUTPUT_DIR"),
        (["--output", "mine"], "summary.json would be replaced"),
        (["--output", "mine/summary.json"], "cannot be written to"),
        (["--search", "gone.yaml"], "gone.yaml cannot be read"),
    ],
)
def test_a_mistake_in_any_setting_exits_2_before_the_first_run(arguments, message, capsys):
    Path("mine").mkdir()
    Path("mine/summary.json").write_text("{}")
    assert command("sweep", "--config", TOY, "--output", "out", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().rglob("seed_*"))


def test_a_second_sweep_in_one_folder_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("framework.workbench.sweep.record._WAIT_SECONDS", 0.01)
    with lock_sweep(Path("out").absolute()):
        assert command("sweep", "--config", TOY, "--output", "out") == 2
    assert "in use by another sweep" in capsys.readouterr().err


def test_values_are_split_only_at_commas_outside_brackets_and_quotes():
    axes = read_axes(["A=[1,2],(3, 4) , {x: [a, 'b,]']}", "B=\"p,q\",it's,dog's", " C = a=b"])
    assert axes == {"A": ["[1,2]", "(3, 4)", "{x: [a, 'b,]']}"], "B": ['"p,q"', "it's", "dog's"], "C": ["a=b"]}


def test_a_settings_name_is_short_and_has_no_secret_and_its_folder_stays_inside():
    keys = {"MODEL.NAME": "a", "SOLVER.IMS_PER_BATCH": "8", "TEST.IMS_PER_BATCH": "4", "MODEL.ARGS.depth": "2"}
    assert label_of(keys) == "MODEL.NAME=a, SOLVER.IMS_PER_BATCH=8, TEST.IMS_PER_BATCH=4, depth=2"
    secret = [label_of({"MODEL.WEIGHTS": f"https://host/w.pth?token={token}"}) for token in ("hunter2", "hunter3")]
    assert "hunter" not in "".join(secret)
    assert secret[0] != secret[1]
    for label in ("..", "A=../../b", "A=$(x) `y`;z", "-A=" + "猫" * 300):
        name = folder_name(label)
        assert (Path(name).name, name.strip("./-$`; ")) == (name, name)
        assert 0 < len(name.encode()) < 250


SEARCH = """
TRIALS: {trials}
RANDOM_TRIALS: 2
SPACE:
  HOOKS.2.ARGS.x: {{LOW: 0.001, HIGH: 10, LOG: true}}
  HOOKS.2.ARGS.n: {{LOW: 1, HIGH: 9}}
  HOOKS.2.ARGS.colour: {colours}
"""
SEARCHING = (*WATCHED, "HOOKS", "[notes_start, ends_sweep, known_error]", "--search", "search.yaml")
SEARCHING += ("TEST.BEST_METRIC", "error", "TEST.EVAL_PERIOD", 1, "SOLVER.MAX_ITER", 5)


@pytest.mark.slow
def test_a_search_stops_poor_trials_repeats_the_best_and_resumes_as_if_undisturbed(capsys):
    for folder in ("calm", "out"):
        Path("search.yaml").write_text(SEARCH.format(trials=2, colours="[red]"))
        if folder == "out":
            Path("plot").write_text(json.dumps({2: (3, "kill_all")}))
            sweep(*SEARCHING, "--output", folder, status=-signal.SIGKILL)
            Path("patient").touch()
        sweep(*SEARCHING, "--output", folder)
        assert len(starts()) == (3 if folder == "out" else 2)
        Path("plot").unlink(missing_ok=True)
        Path("search.yaml").write_text(SEARCH.format(trials=7, colours="[red, green, blue]"))
        printed = sweep(*SEARCHING, "--output", folder, "--seeds", 2)
        assert len(starts()) == 6
    assert summary() == summary("calm")

    entries = summary()
    stopped = [run for entry in entries for run, state in entry["left_out"].items() if state == "stopped"]
    poor = [entry for entry in entries if entry["settings"]["HOOKS.2.ARGS.colour"] != "red"]
    assert poor
    for entry in poor:
        (run,) = entry["left_out"]
        assert run in stopped
        assert max(losses(f"out/{run}")) <= 3
    errors = [entry["mean"]["error"] for entry in entries if entry["runs"]]
    assert errors == sorted(errors)
    best = entries[0]
    assert len(best["runs"]) == 2
    assert f"The best trial has {best['label']}." in printed
    assert config(f"out/{best['runs'][0]}/config.yaml").HOOKS[2].ARGS.x == best["settings"]["HOOKS.2.ARGS.x"]
    assert {type(entry["settings"]["HOOKS.2.ARGS.n"]) for entry in entries} == {int}

    Path("search.yaml").write_text(SEARCH.format(trials=7, colours="[green]"))
    assert command("sweep", *SEARCHING, "--output", "out") == 2
    assert "holds a search with a trial that this SPACE lacks" in capsys.readouterr().err


def test_the_sampler_closes_in_on_the_best_value_and_keeps_away_from_failures():
    study, trials = Study({"x": Range(1e-6, 1e2, True)}, random_trials=5, seed=0), []
    for _ in range(30):
        x = (values := study.suggest(trials))["x"]
        trials.append(Trial(values, "failed") if x > 1 else Trial(values, "finished", [-abs(np.log10(x) + 3)]))
    # Random values would be 2 factors of ten away in the median, and a quarter of them would fail.
    assert np.median([abs(np.log10(each.values["x"]) + 3) for each in trials[10:]]) < 1.3
    assert sum(each.state == "failed" for each in trials[10:]) <= 2


def test_a_space_of_few_settings_is_tried_once_each():
    study, trials = Study({"a": ["x", "y"], "n": Range(1, 3, False)}, random_trials=2, seed=0), []
    while values := study.suggest(trials):
        trials.append(Trial(values, "finished", [values["n"]]))
    assert sorted((each.values["a"], each.values["n"]) for each in trials) == [(a, n) for a in "xy" for n in (1, 2, 3)]


def test_the_search_of_the_docs_is_valid():
    page = (REPOSITORY / "docs/sweeps.md").read_text(encoding="utf-8")
    Path("a.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    assert read_search_file(Path("a.yaml")).space["SOLVER.BASE_LR"] == Range(1e-4, 0.1, True)


def test_a_search_file_may_nest_its_keys_and_choose_between_lists():
    Path("a.yaml").write_text(
        "SPACE:\n  SOLVER:\n    BASE_LR: {LOW: 1e-4, HIGH: 1}\n  INPUT.SIZE: [[32, 32], 64, '007']"
    )
    space = read_search_file(Path("a.yaml")).space
    assert space == {"SOLVER.BASE_LR": Range(1e-4, 1, False), "INPUT.SIZE": ["[32, 32]", "64", '"007"']}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER.BASE_LR: [1, 2]", "a.yaml:1: SOLVER.BASE_LR is not a key here. The keys to explore go under SPACE."),
        ("SPACE: {SOLVER.BASE_LR: {low: 1, high: 2}}", "Did you mean LOW"),
        ("SPACE: {SOLVER.BASE_LR: {LOW: 2, HIGH: 1}}", "needs a LOW and a higher HIGH"),
        ("SPACE: {SOLVER.BASE_LR: {LOW: 0, HIGH: 1, LOG: yes}}", "its LOW has to be above 0"),
        ("SPACE: {SOLVER.BASE_LR: 0.1}", "takes a list of choices"),
        ("SPACE: {SOLVER.BASE_LR: {LOW: -1, HIGH: 1}}", "must be at least 0"),
        ("SPACE: {SOLVER.IMS_PER_BATCH: {LOW: 1, HIGH: 2.5}}", "expected a whole number"),
        ("SPACE: {SOLVER.OPTIMIZER: [sgd, adan]}", "With OPTIMIZER=adan:"),
        ("SPACE: {SEED: [1, 2]}", "cannot explore SEED"),
        ("SPACE: {DATASETS.TEST: [[]]}", "has no result to go by"),
        ("TRIALS: 0\nSPACE: {TF32: [true]}", "a.yaml:1: TRIALS is from 1"),
    ],
)
def test_a_mistake_in_a_search_file_exits_2_before_the_first_run(text, message, capsys):
    Path("a.yaml").write_text(text)
    assert command("sweep", "--config", TOY, "--output", "out", "--search", "a.yaml") == 2
    assert message in capsys.readouterr().err
    assert not list(Path().rglob("seed_*"))
