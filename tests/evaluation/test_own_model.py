"""A score is that of the run's own model, prepared as it was trained, and the best is the best."""

import json
import os
from pathlib import Path

import pytest
import torch

from framework import EVALUATORS, UserError, train
from framework.eval_only import evaluate
from framework.weights.weight_file import read_weights
from tests.digits import command, on_digits, train_digits, write_digits
from tests.runs import config, metrics, results, sabotage


def evaluated(*words, file="run/config.yaml", into="run/eval"):
    assert command("train", "--config", file, "--eval-only", *words) == 0
    return pytest.approx(results(into), abs=1e-6)


def loss_at(step, folder="run"):
    return pytest.approx(next(line["val/loss"] for line in metrics(folder) if line["iter"] == step), abs=1e-6)


@pytest.fixture(autouse=True)
def _digits():
    write_digits()


def test_a_fine_tuned_run_is_scored_and_its_start_only_when_asked_for(capsys):
    train_digits("OUTPUT_DIR", "start")
    train_digits("MODEL.WEIGHTS", "start/model_final.pth")
    assert results("run") == evaluated() != results("start")
    assert f"newest weights, of step 6: {Path.cwd()}/run/model_final.pth" in capsys.readouterr().out
    assert results("start") == evaluated("MODEL.WEIGHTS", "start/model_final.pth")
    assert results("run") == evaluated("OUTPUT_DIR", "scores", into="scores")
    os.rename("run", "moved")
    assert results("moved") == evaluated(file="moved/config.yaml", into="moved/eval")


def test_so_is_it_when_the_whole_project_has_moved(monkeypatch):
    train_digits("OUTPUT_DIR", "project/start")
    os.rename("digits", "project/digits")
    monkeypatch.chdir("project")
    Path("tune.yaml").write_text(on_digits("MODEL.WEIGHTS", "start/model_final.pth").dump())
    assert command("train", "--config", "tune.yaml") == 0
    os.rename("../project", "../moved")
    assert results("run") == evaluated(file="tune.yaml") != results("start")


@pytest.mark.parametrize("is_extension", [False, True])
@pytest.mark.parametrize("hooks", [[], ["moving_average"]])
def test_an_unfinished_run_is_scored_at_its_newest_checkpoint(is_extension, hooks):
    settings = ("HOOKS", [*hooks, sabotage("raise", step=11)[1]], "SOLVER.CHECKPOINT_PERIOD", 5, "TEST.EVAL_PERIOD", 5)
    if is_extension:
        train(on_digits(*settings))
    with pytest.raises(ZeroDivisionError):
        train(on_digits(*settings, "SOLVER.MAX_ITER", 20))
    assert evaluated().expected["loss"] == loss_at(10)
    assert "newest weights, of step 10" in Path("run/eval/log.txt").read_text()


def test_a_run_with_no_weights_yet_is_not_scored_at_random():
    with pytest.raises(ZeroDivisionError):
        train(on_digits(*sabotage("raise", step=1)))
    with pytest.raises(UserError, match="has saved no weights yet"):
        evaluate(on_digits())


def test_weights_are_scored_as_they_were_trained_unless_a_key_is_overridden():
    crop = [{"NAME": "center_crop", "ARGS": {"fraction": 0.7}}]
    trained = train(on_digits("MODEL.PIXEL_MEAN", 120, "MODEL.PIXEL_STD", 20, "INPUT.TEST_TRANSFORMS", crop))
    other = ("MODEL.WEIGHTS", "run/model_final.pth", "OUTPUT_DIR", "scores")
    assert evaluate(on_digits(*other)) == pytest.approx(trained)
    assert "MODEL.PIXEL_MEAN is [120.0], as the weights were trained" in Path("scores/log.txt").read_text()
    overridden = evaluate(on_digits(*other, "MODEL.PIXEL_MEAN", 0))
    assert overridden["loss"] != pytest.approx(trained["loss"])
    Path("own.yaml").write_text("_BASE_: run/config.yaml\nMODEL: {WEIGHTS: run/model_final.pth, PIXEL_MEAN: 0}\n")
    assert overridden == evaluated("OUTPUT_DIR", "scores", file="own.yaml", into="scores")


def test_a_models_arguments_come_from_its_weights_too(toy):
    trained = train(toy("MODEL.ARGS.batch_norm", True))
    assert evaluate(toy("MODEL.WEIGHTS", "output/toy/model_final.pth", "OUTPUT_DIR", "scores")) == pytest.approx(
        trained
    )


def test_an_argument_that_only_the_recipe_has_is_left_out(toy):
    trained = train(toy())
    content = torch.load("output/toy/model_final.pth")
    content["config"]["MODEL"]["ARGS"] = {}  # as before defaults were recorded
    torch.save(content | {"format": 1}, "released.pth")
    Path("recipe.yaml").write_text(toy("MODEL.ARGS.batch_norm", True).dump())
    cfg = config("recipe.yaml", "MODEL.WEIGHTS", "released.pth", "OUTPUT_DIR", "scores")
    assert evaluate(cfg) == pytest.approx(trained)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_weight_file_with_a_zeroed_part_is_refused(has_checksum):
    train_digits()
    file = Path("run/model_best.pth")
    if not has_checksum:
        torch.save(torch.load(file), file)
    content = bytearray(file.read_bytes())
    content[200_000:240_000] = bytes(40_000)
    file.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        read_weights(str(file))


@pytest.fixture
def mae():
    """An evaluator whose one result is 3, 1, 2 and 4 in turn."""
    values = iter([3, 1, 2, 4])

    @EVALUATORS.register("mae")
    class Mae:
        def process(self, predictions, targets):
            pass

        def compute(self):
            return {"mae": next(values)}

    return Mae


def best_step():
    return torch.load("output/toy/model_best.pth")["iter"]


def test_the_best_model_early_stopping_and_the_report_go_by_the_declared_direction(toy, mae, capsys):
    mae.lower_is_better = ("mae",)
    train(toy("TEST.EVALUATORS", "mae", "HOOKS", "{NAME: early_stopping, ARGS: {patience: 1}}"))
    assert (best_step(), metrics()[-1]["iter"]) == (10, 15)
    assert capsys.readouterr().out.endswith(f"The best mae is 1, in {Path.cwd()}/output/toy/model_best.pth\n")
    train(toy("TEST.EVALUATORS", "mae", "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", "other"))
    assert command("report", "output/toy", "other", "--output", "report.html") == 0
    assert "other: mae 4, +2 against toy." in capsys.readouterr().out


@pytest.mark.parametrize(("mode", "step"), [("min", 10), ("max", 20)])
def test_the_key_overrides_it(toy, mae, mode, step):
    mae.lower_is_better = ("mae",)
    train(toy("TEST.EVALUATORS", "mae", "TEST.BEST_MODE", mode))
    assert best_step() == step
    assert json.loads(Path("output/toy/directions.json").read_text())["directions"] == {"mae": mode}


@pytest.mark.parametrize(
    "settings",
    [
        ("TEST.EVALUATORS", "mae"),
        ("TEST", "{EVALUATORS: [accuracy, mae], BEST_METRIC: mae}"),
        ("TEST.EVALUATORS", "[accuracy, mae]", "HOOKS", "{NAME: early_stopping, ARGS: {metric: mae}}"),
    ],
)
def test_a_deciding_metric_with_no_direction_is_refused_before_step_0(toy, mae, settings):
    with pytest.raises(UserError, match=r'Add `lower_is_better = \("(mae|NAME)",\)`'):
        train(toy(*settings))
    assert not Path("output/toy/metrics.jsonl").exists()
