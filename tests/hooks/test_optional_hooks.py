import json
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.transforms.v2 import functional

from framework import DATASETS, HOOKS, Hook, ImageBatch, Predictor, UserError, build_model, train
from framework.eval_only import evaluate
from tests.runs import NOISY, REPOSITORY, STACKED, config, final_weights, metrics, results, train_net


def hook(name, /, **arguments):
    return {"NAME": name, "ARGS": arguments}


@HOOKS.register("watches")
class Watches(Hook):
    """Calls a test's own function after each step."""

    look = None

    def after_train_iter(self, runner):
        type(self).look(runner)


@HOOKS.register("scripted_results")
class ScriptedResults(Hook):
    priority = "HIGHEST"

    def __init__(self, values: list[float], name: str = "top1"):
        self.values, self.name = values, name

    def after_eval(self, runner):
        runner.results[self.name] = self.values[runner.iter - 1]


def test_a_classifiers_validation_loss_is_that_of_evaluation_and_training_is_untouched(toy):
    train(toy(*NOISY, "HOOKS", "validation_loss", "TEST.BEST_METRIC", "total_loss"))
    train(toy(*NOISY, "OUTPUT_DIR", "plain"))
    assert results()["total_loss"] == pytest.approx(results()["loss"], abs=1e-5)
    assert metrics()[-1]["val/total_loss"] == results()["total_loss"]
    torch.testing.assert_close(final_weights(), final_weights("plain"), atol=0, rtol=0)


def test_a_detectors_validation_losses_are_the_means_over_its_test_images(blocks):
    cfg = blocks("HOOKS", "validation_loss", "SOLVER.MAX_ITER", 1, "INPUT.TEST_TRANSFORMS", [], "TEST.IMS_PER_BATCH", 1)
    train(cfg)
    model, data = Predictor("output/blocks/model_final.pth").model, DATASETS.entries()["detection"].target
    model.training, expected = True, []
    for image, target in data(Path("blocks"), "val"):
        pixels = functional.normalize(
            functional.to_image(image.open()).float(), cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD
        )
        expected.append(model(ImageBatch(pixels[None], [pixels.shape[1:]]), [target]))
    means = {f"losses/{name}": sum(each[name].item() for each in expected) / 7 for name in expected[0]}
    found = {name: value for name, value in results("output/blocks").items() if "loss" in name}
    assert found == pytest.approx(means | {"total_loss": sum(means.values())}, rel=1e-4)


def test_a_two_stage_detector_has_validation_losses_for_each_head(blocks):
    arguments = {"NAME": "mask_rcnn", "ARGS": {"proposals": [20, 10]}}
    found = train(blocks("MODEL", arguments, "HOOKS", "validation_loss", "SOLVER.MAX_ITER", 1))
    assert min(found[f"losses/loss_{name}"] for name in ("mask", "objectness", "classifier")) > 0


@pytest.mark.parametrize(
    ("name", "values", "arguments", "last"),
    [
        ("top1", [1, 2, 2, 3, 3, 1, 9], {"patience": 2}, 6),
        ("top1", [1, 1.4, 1.9, 9], {"patience": 2, "min_delta": 1}, 3),
        ("loss", [5, 4, 3, 4, 0], {"patience": 1, "metric": "loss"}, 4),
    ],
)
def test_early_stopping_counts_evaluations_without_a_gain(toy, capsys, name, values, arguments, last):
    hooks = [hook("early_stopping", **arguments), hook("scripted_results", values=values, name=name)]
    cfg = toy("TEST.EVAL_PERIOD", 1, "HOOKS", hooks)
    train(cfg)
    train(cfg)
    assert metrics()[-1]["iter"] == last
    assert f"is finished, at step {last}" in capsys.readouterr().out


def test_the_moving_average_is_pytorchs_and_is_what_is_evaluated_and_written(toy, monkeypatch):
    cfg = toy(*NOISY, "HOOKS", [hook("moving_average", decay=0.8, warmup=False), "watches"])
    theirs = AveragedModel(build_model(cfg), multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    monkeypatch.setattr(Watches, "look", lambda runner: theirs.update_parameters(runner.model))
    train(cfg)
    floats = {name: tensor for name, tensor in theirs.module.state_dict().items() if tensor.is_floating_point()}
    torch.testing.assert_close({name: final_weights()[name] for name in floats}, floats)
    assert evaluate(cfg) == pytest.approx(results())
    best = evaluate(toy(*NOISY, "MODEL.WEIGHTS", "output/toy/model_best.pth"))
    assert best["loss"] == pytest.approx(max(metrics(), key=lambda line: line.get("val/top1", 0))["val/loss"])

    train(toy(*NOISY, "OUTPUT_DIR", "plain"))
    trained = torch.load(max(Path("output/toy/checkpoints").glob("*.pth")))["model"]
    torch.testing.assert_close(trained, final_weights("plain"), atol=0, rtol=0)


def test_the_warmup_of_the_moving_average_follows_its_formula(toy, monkeypatch):
    seen = []
    monkeypatch.setattr(Watches, "look", lambda runner: seen.append(runner.model.head.bias.detach().clone()))
    train(toy("HOOKS", ["moving_average", "watches"], "SOLVER.MAX_ITER", 2))
    torch.testing.assert_close(final_weights()["head.bias"], 3 / 12 * seen[0] + 9 / 12 * seen[1])


def changes(toy, monkeypatch, *hooks):
    """For each tensor, the steps after the first that changed it."""
    states = []
    monkeypatch.setattr(
        Watches, "look", lambda runner: states.append({k: v.clone() for k, v in runner.model.state_dict().items()})
    )
    train(toy(*NOISY, "SOLVER.MAX_ITER", 9, "SOLVER.IMS_PER_BATCH", 7, "HOOKS", [*hooks, "watches"]))
    return {name: [n + 1 for n in range(1, 9) if not states[n][name].equal(states[n - 1][name])] for name in states[0]}


def test_freezing_by_name_holds_weights_and_statistics_through_evaluations(toy, monkeypatch):
    changed = changes(toy, monkeypatch, hook("freeze", names=["backbone", "no*"], start=2, end=7))
    assert changed["backbone.0.weight"] == changed["norm.bias"] == changed["norm.running_mean"] == [2, 8, 9]
    assert changed["head.weight"] == list(range(2, 10))


def test_unfreezing_by_epoch_may_leave_batchnorm_alone(toy, monkeypatch):
    thaw = hook("unfreeze", names=["*.weight"], start=2, unit="epoch", batch_norm=False)
    changed = changes(toy, monkeypatch, hook("freeze", names=["backbone", "norm"]), thaw)
    assert changed["backbone.0.weight"] == [7, 8, 9]
    assert changed["backbone.0.bias"] == changed["norm.weight"] == changed["norm.running_mean"] == []


@pytest.mark.parametrize(("length", "traced"), [(10, 3), (2, 2)])
def test_the_trace_has_the_steps_that_were_asked_for(toy, length, traced):
    train(toy("HOOKS", hook("profiler", start=1, steps=3), "SOLVER.MAX_ITER", length))
    events = json.loads(Path("output/toy/profile/trace_rank0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::conv2d" for event in events) == traced
    assert "aten::conv" in Path("output/toy/profile/operators_rank0.txt").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("HOOKS", hook("freeze", names="bakbone")), "Did you mean backbone"),
        (("HOOKS", hook("freeze", names="*")), "leaves no weight to train"),
        (("HOOKS", hook("early_stopping", metric="top_1")), "Did you mean top1"),
        (("HOOKS", "early_stopping", "DATASETS.TEST", []), "nothing to watch"),
        (("HOOKS", "validation_loss", "DATASETS.TEST", []), "has no data"),
        (("HOOKS", hook("moving_average", decay=99.9)), "from 0 to under 1"),
    ],
)
def test_a_hook_that_cannot_work_says_so_before_the_first_step(toy, overrides, message):
    with pytest.raises(UserError, match=message):
        train(toy(*overrides))
    assert not Path("output/toy/metrics.jsonl").exists() or metrics() == []


def all_hooks(names):
    return [
        "validation_loss",
        hook("moving_average", decay=0.9),
        hook("freeze", names=names, start=3, end=12),
        # No gain is this large, so it stops at the fourth evaluation.
        hook("early_stopping", metric="total_loss", patience=3, min_delta=100),
        hook("profiler", start=5, steps=3),
        "gradient_norms",
    ]


NORMS = ("PLUGINS", REPOSITORY / "projects" / "gradient_norms" / "hook.py", "TEST.EVAL_PERIOD", 4)


def logged(folder):
    return [{k: v for k, v in line.items() if k.startswith(("val/", "grad_norm", "total"))} for line in metrics(folder)]


@pytest.mark.parametrize(("step", "event"), [(7, "before_train_iter"), (8, "before_eval"), (12, "after_eval")])
def test_all_of_them_resume_exactly(toy, step, event):
    def run(folder):
        fault = hook("sabotage", how="raise", step=step, event=event, marker=Path("spent").absolute())
        train(toy(*NOISY, *NORMS, "HOOKS", [*all_hooks(["backbone", "norm"]), fault], "OUTPUT_DIR", folder))

    with pytest.raises(ZeroDivisionError):
        run("broken")
    run("broken")
    run("whole")
    assert (metrics("broken")[-1]["iter"], logged("broken")) == (16, logged("whole"))
    torch.testing.assert_close(final_weights("broken"), final_weights("whole"), atol=0, rtol=0)
    assert Path("broken/profile/trace_rank0.json").exists()


@pytest.mark.slow
def test_all_of_them_work_on_two_processes_and_move_from_ddp_to_fsdp_to_one():
    settings = (*NORMS, "HOOKS", json.dumps(all_hooks(["*.0.*"])))
    train_net("--config", STACKED, "--num-procs", 2, *settings, "SOLVER.MAX_ITER", 8)
    assert Path("output/toy/profile/trace_rank1.json").exists()
    train_net("--config", STACKED, "--num-procs", 2, *settings, "SOLVER.MAX_ITER", 12, "DISTRIBUTED.STRATEGY", "fsdp")
    train(config(STACKED, *settings, "SOLVER.MAX_ITER", 12, "OUTPUT_DIR", "one"))
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)
    for folder in ("output/toy", "one"):
        train(config(STACKED, *settings, "OUTPUT_DIR", folder))
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)
    assert len(logged("one")) == 16
    assert logged("output/toy") == [pytest.approx(line, abs=1e-4) for line in logged("one")]
