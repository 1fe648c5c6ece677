import copy
from pathlib import Path

import pytest
import torch

from benchmarks.reliability.kills import differences
from framework import UserError, build_hooks, train
from tests.engine.test_runner import Recorder, assembled, run
from tests.runs import STACKED, config, final_weights, losses, metrics, results

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def fp16(*overrides):
    return config(STACKED, "SOLVER.PRECISION", "fp16", *overrides)


def overflow(*steps):
    return {"NAME": "overflow", "ARGS": {"steps": list(steps)}}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["{NAME: sgd, ARGS: {momentum: 0.9}}", "adamw", "lamb"])
def test_an_overflow_on_the_first_step_is_skipped_and_the_run_resumes_exactly(device, optimizer):
    hooks = [overflow(1, 9), {"NAME": "sabotage", "ARGS": {"how": "raise", "step": 8, "marker": "failed"}}]
    settings = ("HOOKS", hooks, "SOLVER.OPTIMIZER", optimizer, "MODEL.ARGS.norm", True, "MODEL.DEVICE", device)
    settings += ("SOLVER.CHECKPOINT_PERIOD", 1, "DETERMINISTIC", True)
    with pytest.raises(ZeroDivisionError):
        train(fp16(*settings))
    train(fp16(*settings))
    train(fp16(*settings, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []
    assert [step for step, loss in losses().items() if loss is None] == [1, 9]
    assert metrics()[0]["loss_scale"] == 2**15
    assert all(tensor.isfinite().all() for tensor in final_weights().values())
    assert results()["top1"] > 50


@pytest.mark.parametrize("scale", ["dynamic", 128])
def test_clipping_and_skipping_are_those_of_a_plain_loop(scale):
    cfg = fp16("SOLVER.LOSS_SCALE", scale, "SOLVER.CLIP_GRADIENTS", "{ENABLED: true, CLIP_VALUE: 0.1}")
    cfg = cfg.thawed()
    cfg.HOOKS = [overflow(3)]
    runner = assembled(cfg, recorder := Recorder(), *build_hooks(cfg))
    model = copy.deepcopy(runner.model)
    run(runner)

    optimizer, factor = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), 2**16 if scale == "dynamic" else scale
    for images, labels in recorder.batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(images, labels)["loss_cls"]
        (loss * factor).backward()
        for weight in model.parameters():
            weight.grad /= factor
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).isfinite():
            optimizer.step()
        elif scale == "dynamic":
            factor /= 2
    torch.testing.assert_close(final_weights(), model.state_dict(), atol=1e-5, rtol=0)
    assert metrics()[-1]["loss_scale"] == factor < 2**16


def test_a_skipped_steps_loss_is_left_out_of_the_mean():
    train(fp16("HOOKS", [overflow(2)], "SOLVER.MAX_ITER", 4, "LOG_INTERVAL", 4))
    train(fp16("HOOKS", [overflow(2)], "SOLVER.MAX_ITER", 4, "OUTPUT_DIR", "each"))
    assert losses()[4] == pytest.approx(sum(losses("each")[step] for step in (1, 3, 4)) / 3)


def test_a_run_whose_every_step_overflows_is_stopped():
    with pytest.raises(FloatingPointError, match=r"50 steps up to step 50 have all overflowed.*LOSS_SCALE"):
        train(fp16("SOLVER.LOSS_SCALE", 1e30, "SOLVER.MAX_ITER", 60))


@pytest.mark.parametrize("level", ["O0", "O1", "o2", "O3", "O4"])
def test_an_opt_level_trains_as_the_keys_that_its_one_line_names(level):
    train(config(STACKED, "OPT_LEVEL", level, "SOLVER.PRECISION", "auto", "SOLVER.MAX_ITER", 3))
    (line,) = [line for line in Path("output/toy/log.txt").read_text().splitlines() if "OPT_LEVEL" in line]
    keys = line.partition(" as ")[2].partition(". ")[0].rstrip(".").replace(",", "").split()
    assert keys[:2] == ["SOLVER.PRECISION", "fp32" if level == "O0" else "fp16"]
    assert ("MODEL.CHANNELS_LAST" in keys, "WARNING" in line) == (level == "O4", level == "O3")
    train(config(STACKED, *keys, "SOLVER.MAX_ITER", 3, "OUTPUT_DIR", "by_keys"))
    torch.testing.assert_close(final_weights(), final_weights("by_keys"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("OPT_LEVEL", "O1", "SOLVER.PRECISION", "bf16"), "O1 means fp16, but SOLVER.PRECISION is bf16"),
        (("OPT_LEVEL", "01"), "'01' is not one of"),
        (("SOLVER.LOSS_SCALE", "dinamic"), "dynamic"),
        (("SOLVER.LOSS_SCALE", "0"), "must be at least"),
    ],
)
def test_a_mistaken_precision_is_refused(toy, overrides, message):
    with pytest.raises(UserError, match=message):
        train(toy(*overrides))
