import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework import EVALUATORS, HOOKS, Hook, UserError, comm, train
from framework.hooks import throughput
from tests.runs import TOY, TRAIN_NET, config, final_weights, losses, metrics, results


def test_a_run_writes_its_files_and_its_config_repeats_it(toy):
    returned = train(toy("MODEL.ARGS.dropout", "1e-1", "INPUT.TRAIN_TRANSFORMS", "toy_flip"))
    assert sorted(os.listdir("output/toy")) == [
        *(".visionrig.json", "checkpoints", "config.yaml", "confusion_matrix.json", "directions.json", "log.txt"),
        *("metrics.jsonl", "model_best.pth", "model_final.pth", "plugin_source", "provenance.json"),
        *("results.json", "tensorboard", "timing.json", "worst_images.json"),
    ]
    assert sorted(os.listdir("output/toy/checkpoints")) == [f"step_000000{step}.pth" for step in (10, 15, 20)]
    assert returned == results()
    for name in ("model_final.pth", "model_best.pth"):
        saved = torch.load(f"output/toy/{name}", weights_only=True)
        assert saved.keys() == {"model", "config", "classes", "format", "from_plugins", "iter"}
        assert (saved["classes"][2], saved["config"]["MODEL"]["ARGS"]["dropout"]) == ("class 2", 0.1)

    train(config("output/toy/config.yaml", "OUTPUT_DIR", "again"))
    assert losses("again") == losses()


def test_a_line_has_the_mean_loss_since_the_last_and_tensorboard_has_the_same(toy):
    train(toy())
    train(toy("LOG_INTERVAL", 3, "OUTPUT_DIR", "sparse"))
    lines, each = metrics("sparse"), losses()
    assert [(line["iter"], line["epoch"]) for line in lines[:5]] == [(3, 1), (5, 1), (6, 2), (9, 2), (10, 2)]
    assert lines[3]["total_loss"] == pytest.approx((each[7] + each[8] + each[9]) / 3)
    events = EventAccumulator("sparse/tensorboard").Reload()
    for name in ("total_loss", "lr", "images_per_second", "val/top1"):
        expected = {line["iter"]: line[name] for line in lines if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)


def test_a_hooks_scalar_is_logged_at_the_step_that_added_it(toy):
    @HOOKS.register("adds_scalars")
    class AddsScalars(Hook):
        def after_backward(self, runner):
            runner.add_scalar("every_step", torch.tensor(runner.iter + 1.0, requires_grad=True))
            if runner.iter == 1:
                runner.add_scalar("once", 7)

    train(toy("HOOKS", "adds_scalars", "LOG_INTERVAL", 5))
    assert metrics()[0] == {"iter": 2, "epoch": 1, "once": 7}
    assert [line["every_step"] for line in metrics()[1:]] == [5, 10, 15, 20]


def test_without_a_terminal_there_are_plain_lines_and_one_throughput_line_an_epoch(toy, capsys):
    train(toy())
    printed = capsys.readouterr().out
    assert re.findall(r"^\[THROUGHPUT\] Epoch (\d): \d+\.\d img/s \(global, 1 proc\)$", printed, re.M) == list("1234")
    assert re.search(r"^Epoch 2/4  step 7/20  total_loss .* \d\d:\d\d left$", printed, re.M)
    assert "\r" not in printed
    assert Path("output/toy/log.txt").read_text().count("[THROUGHPUT]") == 4


@pytest.mark.slow
def test_on_a_terminal_there_is_a_bar_with_the_time_left():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    with subprocess.Popen([sys.executable, TRAIN_NET, "--config", TOY], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=ours, capture_output=True, timeout=120).stdout.decode()
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"Epoch 2/4: +\d+%\|.*\| \d+/20 \[\d\d:\d\d<\d\d:\d\d", shown)
    assert "step 7/20" not in shown
    assert "step 7/20" in Path("output/toy/log.txt").read_text()


def test_throughput_is_all_images_over_the_slowest_time_without_evaluation(monkeypatch):
    clock, said, scalars = SimpleNamespace(now=0.0), [], {}
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(
        comm, "all_gather_object", lambda span: [span, type(span)(span.images // 2, span.seconds / 4, 0)]
    )
    runner = SimpleNamespace(
        **{"batch": SimpleNamespace(size=10), "data_seconds": 0.5, "epoch": 2, "rank": 0, "world_size": 2},
        **{"synchronize": lambda: None, "is_due": lambda period: False, "add_scalar": scalars.__setitem__},
        logger=SimpleNamespace(info=said.append),
    )
    hook = throughput.Throughput(log_interval=20)
    for step in range(3):
        runner.step_started = clock.now
        clock.now += 2
        hook.after_train_iter(runner)
        if step == 1:
            hook.before_eval(runner)
            clock.now += 100
    hook.after_train_epoch(runner)
    assert said == ["[THROUGHPUT] Epoch 3: 7.5 img/s (global, 2 proc)", "Epoch 3 waited for data 25.0% of its time."]
    assert scalars == {"images_per_second": 7.5, "data_wait_share": 0.25}


def test_a_non_finite_loss_is_named_with_its_step_and_nothing_good_is_replaced(toy):
    cfg = toy("HOOKS", "{NAME: sabotage, ARGS: {how: nan, step: 8}}", "SOLVER.CHECKPOINT_PERIOD", 1, "LOG_INTERVAL", 50)
    with pytest.raises(FloatingPointError, match="The loss loss_cls is nan at step 8"):
        train(cfg)
    saved = sorted(Path("output/toy").rglob("*.pth"))
    assert [path.name for path in saved] == [*(f"step_0000000{step}.pth" for step in (5, 6, 7)), "model_best.pth"]
    assert all(tensor.isfinite().all() for path in saved for tensor in torch.load(path)["model"].values())
    assert "loss_cls is nan" in Path("output/toy/log.txt").read_text()


def test_weights_ruined_under_a_finite_loss_are_not_saved(toy):
    @HOOKS.register("ruins_gradient")
    class RuinsGradient(Hook):
        def after_backward(self, runner):
            runner.model.head.bias.grad.fill_(float("inf"))

    with pytest.raises(FloatingPointError, match=r"head\.bias is not finite after step 1"):
        train(toy("HOOKS", "ruins_gradient", "SOLVER.MAX_ITER", 1, "DATASETS.TEST", "[]"))
    assert not list(Path("output").rglob("*.pth"))


@pytest.mark.parametrize(("metric", "best_step"), [("score", 10), ("some_loss", 15)])
def test_the_best_weights_are_those_of_the_best_evaluation(toy, metric, best_step):
    script = iter([2, 3, 1, 3])

    @EVALUATORS.register("scripted")
    class Scripted:
        higher_is_better, lower_is_better = ("score",), ("some_loss",)

        def process(self, predictions, targets):
            pass

        def compute(self):
            return dict.fromkeys(["other", "score", "some_loss"], next(script))

    train(toy("TEST.EVALUATORS", "scripted", "TEST.BEST_METRIC", metric))
    best = torch.load("output/toy/model_best.pth")["model"]
    torch.testing.assert_close(best, torch.load(f"output/toy/checkpoints/step_{best_step:08d}.pth")["model"])
    assert not torch.equal(best["head.bias"], final_weights()["head.bias"])


def test_a_mistyped_best_metric_is_refused_before_training(toy):
    with pytest.raises(UserError, match="Did you mean top1"):
        train(toy("TEST.BEST_METRIC", "top-1"))
    assert not Path("output/toy/metrics.jsonl").exists()


def test_evaluation_comes_every_period_and_when_a_hook_stops_the_run(toy):
    train(toy("TEST.EVAL_PERIOD", 3, "HOOKS", "{NAME: sabotage, ARGS: {how: stop, step: 7}}"))
    assert [line["iter"] for line in metrics() if "val/top1" in line] == [3, 6, 7]
    torch.testing.assert_close(final_weights(), torch.load("output/toy/checkpoints/step_00000007.pth")["model"])
