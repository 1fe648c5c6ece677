"""A plugin's hook can do whatever a built-in one does."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.reliability.kills import differences
from framework import HOOKS, Hook, UserError, get_cfg, train
from framework.eval_only import evaluate
from tests.runs import NOISY, REPOSITORY, TOY, final_weights, losses, metrics, results, sabotage, train_net

DEFAULTS = [choice.NAME for choice in get_cfg().DEFAULT_HOOKS]
RECORDER = """
import json
from framework import HOOKS, Hook

@HOOKS.register("{name}", affects_training=False)
class RecordsLines(Hook):
    def after_backward(self, runner):
        if runner.iter == runner.rank:
            runner.add_scalar("from_rank", runner.rank)

    def after_log(self, runner):
        with open(f"lines_{{runner.rank}}", "a") as file:
            print(json.dumps(runner.metrics), file=file)
"""


def write_recorder(name):
    Path(f"{name}.py").write_text(RECORDER.format(name=name))
    return "PLUGINS", f"{name}.py"


def recorded_lines(rank=0):
    return [json.loads(line) for line in Path(f"lines_{rank}").read_text().splitlines()]


def without(*names):
    return [name for name in DEFAULTS if name not in names]


def tensorboard_losses(folder):
    return [
        (each.step, each.value) for each in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("total_loss")
    ]


@pytest.mark.slow
def test_copies_of_the_built_in_hooks_give_the_same_run_across_a_stop(toy):
    optional = ["moving_average", "validation_loss", "early_stopping"]
    Path("copies").mkdir()
    for name in (*DEFAULTS, *optional):
        original = HOOKS.get(name)
        source = inspect.getsource(inspect.getmodule(original)).replace(f'register("{name}"', f'register("my_{name}"')
        Path(f"copies/my_{name}.py").write_text(source.replace(f"class {original.__name__}(", f"class Own_{name}("))
    stop = sabotage("terminate", step=10, event="before_eval", marker="sent")[1]
    copied = ("DEFAULT_HOOKS", [f"my_{name}" for name in DEFAULTS], "HOOKS", [*(f"my_{n}" for n in optional), stop])
    cfg = toy(*NOISY, "PLUGINS", "copies", *copied)
    with pytest.raises(KeyboardInterrupt):
        train(cfg)
    train(cfg)
    train(toy(*NOISY, "HOOKS", optional, "OUTPUT_DIR", "built_in"))

    assert differences(Path("output/toy"), Path("built_in")) == []
    assert (results(), tensorboard_losses("output/toy")) == (results("built_in"), tensorboard_losses("built_in"))
    assert json.loads(Path("output/toy/timing.json").read_text())["starts"] == 2
    saved = torch.load("output/toy/checkpoints/step_00000020.pth")["training"]["hooks"]
    assert saved.keys() == {"Own_evaluation", "Own_tensorboard", "Own_early_stopping"}


def test_a_default_hook_can_be_dropped(toy):
    train(toy("DEFAULT_HOOKS", without("tensorboard", "evaluation"), "SOLVER.MAX_ITER", 2))
    assert list(losses()) == [1, 2]
    assert not any(Path("output/toy", name).exists() for name in ("tensorboard", "results.json"))


@pytest.mark.slow
def test_a_profiler_and_a_logger_can_come_and_go_on_resume(toy, monkeypatch):
    base = (*NOISY, "SOLVER.LR_SCHEDULER", "constant")
    train(toy(*base, "SOLVER.MAX_ITER", 5))
    added = ("HOOKS", [{"NAME": "profiler", "ARGS": {"start": 0, "steps": 1}}, "comes_and_goes"])
    train(toy(*base, *write_recorder("comes_and_goes"), *added, "SOLVER.MAX_ITER", 10))
    assert recorded_lines() == [line for line in metrics() if line["iter"] > 5]
    assert Path("output/toy/profile/trace_rank0.json").exists()

    monkeypatch.delitem(HOOKS._plugins, "comes_and_goes")  # as in a new process, without that plugin
    train(toy(*base, "DEFAULT_HOOKS", without("tensorboard", "throughput"), "SOLVER.MAX_ITER", 15))
    train(toy(*base))
    train(toy(*base, "OUTPUT_DIR", "undisturbed"))
    torch.testing.assert_close(final_weights(), final_weights("undisturbed"), rtol=0, atol=0)
    assert losses() == losses("undisturbed")
    assert [step for step, _ in tensorboard_losses("output/toy")] == [3, 5, 6, 9, 10, 18, 20]
    assert "starts afresh" not in Path("output/toy/log.txt").read_text()


@pytest.mark.parametrize(("key", "hooks"), [("HOOKS", ["moving_average"]), ("DEFAULT_HOOKS", without("checkpoint"))])
def test_a_hook_that_affects_training_cannot_come_or_go(toy, key, hooks):
    train(toy("SOLVER.MAX_ITER", 1))
    with pytest.raises(UserError, match=rf" {key}\.0\.NAME was"):
        train(toy(key, hooks))


@pytest.mark.slow
def test_every_rank_gets_the_lines_of_rank_0():
    settings = (*write_recorder("on_two_ranks"), "HOOKS", "on_two_ranks", "LOG_INTERVAL", 5)
    train_net("--config", TOY, "--num-procs", 2, *settings)
    assert metrics()[0] == {"iter": 1, "epoch": 1, "from_rank": 0}
    assert recorded_lines(0) == recorded_lines(1) == metrics()


def test_the_average_in_the_docs_is_evaluated_written_and_resumed(toy):
    page = (REPOSITORY / "docs" / "extending" / "hooks.md").read_text(encoding="utf-8")
    Path("average.py").write_text(re.search(r"^# projects/tiny/average.py\n(.*?)^```", page, re.M | re.S)[1])
    biases = []

    @HOOKS.register("keeps_biases")
    class KeepsBiases(Hook):
        def after_train_iter(self, runner):
            biases.append(runner.model.head.bias.detach().clone())

    stop = sabotage("terminate", step=10, marker="sent")[1]
    cfg = toy(
        "PLUGINS", "average.py", "HOOKS", [{"NAME": "uniform_average", "ARGS": {"start": 2}}, "keeps_biases", stop]
    )
    with pytest.raises(KeyboardInterrupt):
        train(cfg)
    trained = evaluate(toy("MODEL.WEIGHTS", "output/toy/checkpoints/step_00000010.pth", "OUTPUT_DIR", "trained"))
    averaged = evaluate(cfg)
    train(cfg)
    assert averaged["loss"] == metrics()[9]["val/loss"] != trained["loss"]
    torch.testing.assert_close(final_weights()["head.bias"], torch.stack(biases[2:]).mean(0))


def test_weights_for_evaluation_need_the_models_names(toy):
    @HOOKS.register("misnames")
    class Misnames(Hook):
        def before_run(self, runner):
            runner.eval_weights["module.head.bias"] = torch.zeros(3)

    with pytest.raises(UserError, match=r"'module\.head\.bias', which the model lacks"):
        train(toy("HOOKS", "misnames", "SOLVER.MAX_ITER", 1))
