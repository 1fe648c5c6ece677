"""The trackers, against a real MLflow server on loopback and W&B's offline mode."""

import itertools
import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import requests

from framework import DATASETS, HOOKS, STEPS, Hook, UserError, train
from framework.hooks.wandb import _last_step_in
from tests.processes import free_port, in_background, wait_until
from tests.runs import REPOSITORY, TOY, config, metrics, python, results, sabotage, train_net

SECRET = "hunter2-the-key"
PATIENT = 120  # seconds, for a busy machine


@pytest.fixture(autouse=True)
def _without_telemetry(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (variables | {"no_proxy": "127.0.0.1", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}).items():
        monkeypatch.setenv(name, value)


class MlflowServer(ExitStack):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = (
            "--backend-store-uri",
            "sqlite:///store.db",
            "--host",
            "127.0.0.1",
            "--port",
            self.port,
            "--workers",
            1,
        )
        self.process = self.enter_context(in_background("-m", "mlflow", "server", *options, log="server.txt"))
        wait_until(self.answers)

    def answers(self):
        assert self.process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health").ok

    def signal(self, number):
        for process in (self.process, *self.process.children(recursive=True)):
            process.send_signal(number)

    def get(self, path, **query):
        return requests.get(f"{self.url}/api/2.0/mlflow/{path}", query).json()

    def runs(self, experiment):
        found = self.get("experiments/get-by-name", experiment_name=experiment).get("experiment")
        query = {"experiment_ids": [found["experiment_id"]] if found else ["0"]}
        return requests.post(f"{self.url}/api/2.0/mlflow/runs/search", json=query).json().get("runs", [])

    def history(self, experiment, name):
        return sorted(
            (point["step"], point["value"])
            for run in self.runs(experiment)
            for point in self.get(
                "metrics/get-history", run_id=run["info"]["run_id"], metric_key=name, max_results=999
            ).get("metrics", [])
        )


def logged(name, folder="output/toy"):
    return [(line["iter"], line[name]) for line in metrics(folder) if name in line]


def senders():
    return [each for each in psutil.Process().children() if any("tracking.sender" in word for word in each.cmdline())]


@pytest.mark.slow
def test_mlflow_has_each_step_once_after_an_outage_a_crash_and_a_server_that_hangs(toy, capsys):
    @DATASETS.register("odd_names")
    class OddNames(DATASETS.get("toy")):
        def __init__(self, api_key: str):
            super().__init__()
            self.classes = ["cat (big)", "cat [big]", "../猫"]

    @HOOKS.register("outage", affects_training=False)
    class Outage(Hook):
        def before_train_iter(self, runner):
            if runner.iter in (3, 13):
                wait_until(lambda: len(server.history("toys", "total_loss")) == runner.iter)
            if runner.iter == 3:
                server.close()
            if runner.iter == 8:
                wait_until(lambda: "MLflow failed" in Path("output/toy/log.txt").read_text())
                server.start()
            if runner.iter == 13:
                raise ZeroDivisionError

    with MlflowServer() as server:
        server.start()
        hook = {"NAME": "mlflow", "ARGS": {"tracking_uri": server.url, "experiment": "toys", "timeout": PATIENT}}
        data = {"NAME": "odd_names", "ARGS": {"api_key": SECRET}}
        shared = ("DATASETS", {"TRAIN": [data], "TEST": [data]})
        with pytest.raises(ZeroDivisionError):
            train(toy(*shared, "HOOKS", [hook, "outage"]))
        assert [run["info"]["status"] for run in server.runs("toys")] == ["FAILED"]
        train(toy(*shared, "HOOKS", [hook], "SOLVER.MAX_EPOCHS", 5))

        printed = capsys.readouterr().out
        assert (printed.count("MLflow failed"), printed.count("MLflow works again")) == (1, 1)
        assert "Resuming at step 10" in printed
        (run,) = server.runs("toys")
        assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "output/toy")
        for name in ("total_loss", "lr", "val/top1"):
            assert server.history("toys", name) == logged(name)
        assert [step for step, _ in logged("total_loss")] == list(range(1, 26))
        latest, params, tags = (
            {each["key"]: each["value"] for each in run["data"][part]} for part in ("metrics", "params", "tags")
        )
        assert sorted(value for name, value in latest.items() if name.startswith("results/")) == sorted(
            value for value in results().values() if value is not None
        )
        assert (params["SOLVER.BASE_LR"], params["SOLVER.MAX_EPOCHS"], tags["config.SOLVER.MAX_EPOCHS"]) == (
            "0.05",
            "4",
            "5",
        )
        assert json.loads(params["DATASETS.TRAIN"])[0]["ARGS"] == {"api_key": "***"}
        assert not any(text in json.dumps(run["data"]) for text in (SECRET, str(REPOSITORY), str(Path.cwd())))

        # A server that takes connections and never answers.
        server.signal(signal.SIGSTOP)
        hook["ARGS"] |= {"experiment": "late", "timeout": 0.5}
        train(toy(*shared, "HOOKS", [hook], "OUTPUT_DIR", "late", "SOLVER.MAX_EPOCHS", 5))
        assert "MLflow does not have all of this run" in capsys.readouterr().out
        assert not senders()
        assert logged("total_loss", "late") == logged("total_loss")
        server.signal(signal.SIGCONT)
        keys = [word for part in ("TRAIN", "TEST") for word in (f"DATASETS.{part}.0.ARGS.api_key", SECRET)]
        for _ in range(2):
            train(config("late/config.yaml", *keys, "HOOKS.0.ARGS.timeout", PATIENT))
        assert server.history("late", "total_loss") == logged("total_loss")
        assert server.history("late", "results/top1") == [(25, results()["top1"])]


def wandb_records(file):
    """By W&B's own reader."""
    result = python("-m", "wandb", "leet", "inspect", "--json", file)
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


@pytest.mark.slow
def test_wandb_offline_has_one_run_with_each_step_once_after_a_kill_on_two_processes():
    hook = {"NAME": "wandb", "ARGS": {"project": "toys", "timeout": PATIENT}}
    Path("keyed.py").write_text("from framework import HOOKS, Hook\nHOOKS.register('keyed')(lambda api_key: Hook())")
    hooks = json.dumps([hook, sabotage("kill", 14, marker="killed")[1], {"NAME": "keyed", "ARGS": {"api_key": SECRET}}])
    arguments = ("--config", TOY, "HOOKS", hooks, "SOLVER.MAX_ITER", 80, "SOLVER.CHECKPOINT_PERIOD", 10)
    arguments += ("TEST.EVAL_PERIOD", 40, "PLUGINS", "keyed.py")
    train_net(*arguments, "--num-procs", 2, status=1)
    assert "Resuming at step" in train_net(*arguments)
    train_net(*arguments)

    files = sorted(Path("output/toy/wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    records = [record for file in files for record in wandb_records(file)]
    lines = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [line["_step"] for line in lines] == list(range(1, 81))
    assert [line["total_loss"] for line in lines] == pytest.approx([loss for _, loss in logged("total_loss")], abs=1e-5)
    run = next(record["run"] for record in records if record["type"] == "run")
    assert (run["project"], run["config"]["update"]["SOLVER"]["BASE_LR"]) == ("toys", 0.05)
    summaries = [record["summary"].get("update", {}) for record in records if record["type"] == "summary"]
    assert [each["results/top1"] for each in summaries if "results/top1" in each] == [results()["top1"]]
    assert not any(text in json.dumps(records) for text in (SECRET, str(REPOSITORY), str(Path.cwd())))

    # As a kill of W&B's own process leaves it: cut off inside a record, here in its second block.
    Path("cut.wandb").write_bytes(files[1].read_bytes()[:40_000])
    whole = [record["history"]["item"]["_step"] for record in wandb_records("cut.wandb") if record["type"] == "history"]
    assert 14 < whole[-1] == _last_step_in(Path("cut.wandb")) < 80


@pytest.fixture
def csv_tracker():
    """The example of the docs."""
    page = (REPOSITORY / "docs/extending/hooks.md").read_text(encoding="utf-8")
    Path("tracker.py").write_text(re.search(r"```python\n(# projects/tiny/tracker.py.*?)```", page, re.S)[1])
    return "PLUGINS", "tracker.py", "HOOKS", {"NAME": "csv_tracker", "ARGS": {"folder": "tracked", "timeout": PATIENT}}


@pytest.mark.slow
def test_a_tracker_of_ones_own_that_is_added_later_gets_the_earlier_steps_and_a_new_config_is_a_new_run(
    toy, csv_tracker
):
    def steps():
        files = sorted(Path("tracked").glob("*.csv"), key=lambda file: file.stat().st_size)
        return [[int(row.split(",")[0]) for row in file.read_text().splitlines()] for file in files]

    train(toy("SOLVER.MAX_ITER", 3))
    train(toy("SOLVER.MAX_ITER", 6, *csv_tracker))
    assert steps() == [[1, 2, 3, 4, 5, 6]]

    # None of these gets as far as a checkpoint.
    for rate, step in ((0.1, 3), (0.1, 5), (0.2, 2)):
        with pytest.raises(ZeroDivisionError):
            train(toy("OUTPUT_DIR", "early", "SOLVER.BASE_LR", rate, *csv_tracker, "SOLVER.STEP", failing_at(step)))
    assert steps() == [[1], [1, 2, 3, 4], [1, 2, 3, 4, 5, 6]]


def failing_at(step):
    calls = itertools.count(1)

    @STEPS.register("fails")
    def fails(model, batch):
        if next(calls) == step:
            raise ZeroDivisionError
        return model(*batch)

    return "fails"


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_tracker_that_is_not_installed_is_refused_before_the_first_step(toy, name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=f"pip install {name}"):
        train(toy("HOOKS", name))


@pytest.mark.slow
def test_the_hooks_modules_import_neither_the_trackers_nor_torch():
    script = "import sys; from framework.hooks import mlflow, wandb\n"
    script += "print({'mlflow', 'wandb', 'torch'} & {*sys.modules})"
    assert python("-c", script, env={"PYTHONPATH": str(REPOSITORY)}).stdout == "set()\n"


def tracked_runs(uri):
    """Each run's losses by its name, as (step, value) in the order in which they came. By MLflow's own client."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return {
        run.info.run_name: [
            (point.step, point.value)
            for point in sorted(
                client.get_metric_history(run.info.run_id, "total_loss"), key=lambda each: (each.timestamp, each.step)
            )
        ]
        for run in client.search_runs([client.get_experiment_by_name("visionrig").experiment_id])
    }


def in_sqlite():
    uri = f"sqlite:///{Path('tracked/runs.db').absolute()}"
    return uri, {"NAME": "mlflow", "ARGS": {"tracking_uri": uri, "timeout": PATIENT}}


def scaled_until(scale, step=None):
    """A step function whose losses are another's times `scale`, as on a device that does not repeat itself."""
    calls = itertools.count(1)

    @STEPS.register("scaled")
    def scaled(model, batch):
        if next(calls) == step:
            raise ZeroDivisionError
        return {name: scale * loss for name, loss in model(*batch).items()}

    return "SOLVER.STEP", "scaled", "SOLVER.MAX_ITER", 9


@pytest.mark.slow
def test_in_mlflow_a_copied_run_is_its_own_a_moved_one_goes_on_and_a_redone_step_has_its_new_value(toy, capsys):
    uri, hook = in_sqlite()
    with pytest.raises(ZeroDivisionError):
        train(toy("HOOKS", [hook], "OUTPUT_DIR", "first", *scaled_until(1, step=9)))
    before = logged("total_loss", "first")
    shutil.copytree("first", "copy")
    train(toy("HOOKS", [hook], "OUTPUT_DIR", "copy", *scaled_until(3)))
    assert tracked_runs(uri) == {"first": before, "copy": logged("total_loss", "copy")}

    Path("first").rename("moved")
    train(toy("HOOKS", [hook], "OUTPUT_DIR", "moved", *scaled_until(2)))
    assert "MLflow has steps 6 to 8 from an earlier start" in capsys.readouterr().out
    after, runs = logged("total_loss", "moved"), tracked_runs(uri)
    assert after[5:8] != before[5:8]
    assert (runs.keys(), runs["first"]) == ({"first", "copy"}, before + after[5:])


@pytest.mark.slow
def test_wandb_says_which_steps_keep_their_first_values_and_a_copy_without_hidden_files_is_its_own(toy, capsys):
    hook = ("HOOKS", {"NAME": "wandb", "ARGS": {"timeout": PATIENT}})
    with pytest.raises(ZeroDivisionError):
        train(toy(*hook, "OUTPUT_DIR", "first", *scaled_until(1, step=9)))
    shutil.copytree("first", "copy", ignore=shutil.ignore_patterns(".*", "wandb"))
    for folder in ("first", "copy"):
        train(toy(*hook, "OUTPUT_DIR", folder, *scaled_until(2)))
    assert (
        capsys.readouterr().out.count("has steps 6 to 8 from an earlier start, and the run redoes them. It keeps") == 1
    )

    (_, resumed), (copied,) = (sorted(Path(each).glob("wandb/offline-run-*/*.wandb")) for each in ("first", "copy"))
    assert resumed.name != copied.name
    summaries = [each["summary"].get("update", {}) for each in wandb_records(resumed) if each["type"] == "summary"]
    assert [each["redone_steps"] for each in summaries if "redone_steps" in each][-1] == [6, 8]
    lines = [each["history"]["item"] for each in wandb_records(copied) if each["type"] == "history"]
    assert [(line["_step"], line["total_loss"]) for line in lines] == logged("total_loss", "copy")


CONNECTS = """
import sys, time
from pathlib import Path
import mlflow.store.tracking.sqlalchemy_store
from framework import TrackedRun
from framework.hooks.mlflow import MLflow

uri, name = sys.argv[1:]
Path(f"ready_{name}").touch()
while len(list(Path().glob("ready_*"))) < 3:
    time.sleep(0.001)
tracker = MLflow(uri)
tracker.connect(TrackedRun(name * 32, name, Path(name), {}))
tracker.send([{"iter": 1, "total_loss": float(name)}])
"""


@pytest.mark.slow
def test_runs_that_start_together_share_a_new_sqlite_file(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    uri, _ = in_sqlite()
    with ExitStack() as stack:
        started = [stack.enter_context(in_background("-c", CONNECTS, uri, name, log=name + ".txt")) for name in "123"]
        assert [each.wait(3 * PATIENT) for each in started] == [0, 0, 0]
    assert tracked_runs(uri) == {name: [(1, float(name))] for name in "123"}
