"""Real processes on gloo."""

import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from framework import UserError, build_hooks, train
from framework.eval_only import evaluate
from tests.processes import is_alive, wait_until
from tests.runs import (
    STACKED,
    TOY,
    TRAIN_NET,
    assert_equals_one_process,
    config,
    losses,
    results,
    sabotage,
    torchrun,
    train_net,
)

pytestmark = pytest.mark.slow

AUGMENTED = ("INPUT.TRAIN_TRANSFORMS", "toy_flip", "TEST.EVALUATORS", "[accuracy, tally]")


@pytest.mark.parametrize("num_procs", [2, 3])
def test_several_processes_give_the_weights_of_one_with_a_last_batch_of_one_image(toy, num_procs):
    printed = train_net("--config", TOY, "--num-procs", num_procs, *AUGMENTED, "DATALOADER.NUM_WORKERS", 1, fresh=True)
    assert_equals_one_process(toy(*AUGMENTED, "OUTPUT_DIR", "one"))
    assert results()["seen"] == 23
    pattern = rf"^\[THROUGHPUT\] Epoch (\d): \d+\.\d img/s \(global, {num_procs} proc\)$"
    assert re.findall(pattern, printed, re.M) == list("1234")


def test_torchrun_gives_the_same(toy):
    result = torchrun(2, "--config", TOY)
    assert result.returncode == 0, result.stdout
    assert_equals_one_process(toy("OUTPUT_DIR", "one"))


def test_eval_only_gives_the_results_of_training_on_any_number_of_processes(toy):
    # BatchNorm's statistics differ between ranks. Two batches for three processes leave one with none.
    overrides = ("MODEL.ARGS.batch_norm", "true", "TEST.IMS_PER_BATCH", "12", *AUGMENTED, "SOLVER.MAX_ITER", "9")
    train_net("--config", TOY, "--num-procs", 2, *overrides)
    assert evaluate(toy(*overrides)) == pytest.approx(results(), abs=1e-6)
    for num_procs in (2, 3):
        Path("output/toy/eval/results.json").unlink()
        train_net("--config", TOY, "--num-procs", num_procs, "--eval-only", *overrides)
        assert results("output/toy/eval") == pytest.approx(results(), abs=1e-6)


def test_scaling_is_resolved_at_the_first_start_and_kept_on_resume(toy):
    scaling = ("SOLVER.SCALE_WITH_WORLD_SIZE", "batch_and_lr")
    printed = train_net("--config", TOY, "--num-procs", 2, *scaling, "SOLVER.MAX_ITER", 4)
    assert "The global batch is 10, and the learning rate 0.1." in printed
    with pytest.raises(UserError, match="was scaled for 2 processes"):
        build_hooks(toy(*scaling))
    train(toy(*scaling))
    assert_equals_one_process(toy("SOLVER.IMS_PER_BATCH", 10, "SOLVER.BASE_LR", 0.1, "OUTPUT_DIR", "one"))
    assert config("output/toy/config.yaml").SOLVER.IMS_PER_BATCH == 10


def test_unused_parameters_train_through_the_key_that_the_error_names(toy):
    command = ("--config", TOY, "--num-procs", 2, "MODEL.ARGS.spare", "true")
    printed = train_net(*command, status=2)
    assert printed.count("spare.weight") == 1
    assert "Traceback" not in printed
    train_net(*command, *re.search(r"set (\S+) (true)", printed).groups())
    assert_equals_one_process(toy("MODEL.ARGS.spare", True, "OUTPUT_DIR", "one"))


def test_parameters_that_a_hook_thaws_and_freezes_stay_shared(toy):
    train_net("--config", TOY, "--num-procs", 2, "HOOKS", "thaw")
    assert_equals_one_process(toy("HOOKS", "thaw", "SOLVER.OPTIMIZER.ARGS.fused", False, "OUTPUT_DIR", "one"))


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_step_may_call_the_model_several_times_and_its_parts_alone(toy, finds_unused):
    step = ("SOLVER.STEP", "in_several_calls", "MODEL.ARGS.batch_norm", True, "MODEL.SYNC_BN", True)
    settings = (
        *step,
        "SOLVER.IMS_PER_BATCH",
        7,
        "SOLVER.MAX_ITER",
        4,
        "DISTRIBUTED.FIND_UNUSED_PARAMETERS",
        finds_unused,
    )
    train_net("--config", TOY, "--num-procs", 2, *settings)
    assert_equals_one_process(toy(*settings, "OUTPUT_DIR", "one"))


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_on_one_rank_ends_all_with_its_traceback_alone(rank):
    printed = train_net(
        "--config", TOY, "--num-procs", 2, *sabotage("raise", rank=rank), status=1, timeout=60, fresh=True
    )
    assert printed.count("Traceback") == 1
    assert "ZeroDivisionError: planted" in printed


def test_under_torchrun_that_traceback_comes_first():
    result = torchrun(2, "--config", TOY, *sabotage("raise", rank=1), "DATALOADER.NUM_WORKERS", 1)
    assert result.returncode != 0
    assert "ZeroDivisionError: planted" in result.stdout.split("Traceback")[1]


def test_a_rank_that_is_killed_ends_the_others_and_is_named():
    printed = train_net("--config", TOY, "--num-procs", 2, *sabotage("kill", rank=1), status=1, timeout=60, fresh=True)
    assert "rank 1 was killed by signal 9" in printed


def test_a_non_finite_loss_on_one_rank_is_named_and_not_saved():
    printed = train_net(
        "--config", TOY, "--num-procs", 2, *sabotage("nan", step=7, rank=1), "LOG_INTERVAL", 50, status=1
    )
    assert "The loss loss_cls is nan at step 7" in printed
    assert [path.name for path in Path("output/toy/checkpoints").iterdir()] == ["step_00000005.pth"]


@pytest.mark.parametrize(("ranks", "last_step"), [([1], 4), ([0, 1], 3)])
def test_a_stop_acts_at_once_if_all_ranks_ask_and_else_a_step_later(ranks, last_step):
    hooks = json.dumps([sabotage("stop", rank=rank)[1] for rank in ranks])
    train_net("--config", TOY, "--num-procs", 2, "HOOKS", hooks)
    assert max(losses()) == last_step


def test_a_stop_that_has_yet_to_act_is_resumed_with_the_run():
    hooks = json.dumps([sabotage("stop", rank=1)[1], sabotage("raise", step=4, marker="failed")[1]])
    command = ("--config", TOY, "--num-procs", 2, "SOLVER.CHECKPOINT_PERIOD", 3, "HOOKS", hooks)
    train_net(*command, status=1)
    assert "Resuming at step 3" in train_net(*command)
    assert max(losses()) == 4


@pytest.mark.parametrize("settings", [(), ("SOLVER.MICRO_BATCH", 2)], ids=["whole", "accumulated"])
def test_a_step_does_not_wait_for_a_rank_that_lags_until_its_gradients_need_it(settings):
    train_net("--config", STACKED, "--num-procs", 2, "LOG_INTERVAL", 50, "HOOKS", "lags", *settings, timeout=60)


@pytest.mark.parametrize(("ranks", "sizes"), [([0, 1], [[2, 2, 2], [2, 1, 1]]), ([1], [[2, 1], [2, 2]])])
def test_ranks_take_as_many_passes_each_when_a_hook_has_changed_their_batches(ranks, sizes):
    hook = json.dumps({"NAME": "doubles_batches", "ARGS": {"ranks": ranks}})
    train_net("--config", STACKED, "--num-procs", 2, "SOLVER", "{MICRO_BATCH: 2, MAX_ITER: 1}", "HOOKS", hook)
    assert [json.loads(Path(f"sizes_{rank}").read_text()) for rank in (0, 1)] == sizes


def test_no_process_outlives_a_killed_launcher():
    arguments = ["--config", TOY, "--num-procs", "2", *sabotage("sleep", rank=1), "DATALOADER.NUM_WORKERS", "1"]
    with subprocess.Popen(
        [sys.executable, TRAIN_NET, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as launcher:
        assert any("step 2/20" in line for line in launcher.stdout)
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    assert len(descendants) >= 6
    wait_until(lambda: not any(map(is_alive, descendants)), 60)
