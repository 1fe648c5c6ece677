import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.reliability.kills import differences
from framework import HOOKS, Hook, UserError, train
from tests.processes import has_printed, in_background, is_alive, wait_until
from tests.runs import NOISY, TOY, TRAIN_NET, losses, metrics, sabotage, train_net

WITH_WORKERS = ("--config", TOY, *NOISY, "DATALOADER.NUM_WORKERS", 1, "SOLVER.CHECKPOINT_PERIOD", 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_procs", "number", "whom"),
    [
        (1, signal.SIGTERM, "group"),
        (2, signal.SIGINT, "group"),
        (2, signal.SIGUSR1, "launcher"),
        (2, signal.SIGTERM, "rank 1"),
    ],
    ids=str,
)
def test_a_signal_saves_and_ends_every_process_and_the_run_goes_on_unchanged(num_procs, number, whom):
    command = (*WITH_WORKERS, "--num-procs", num_procs, *sabotage("wait", step=7, rank=num_procs - 1, marker="waits"))
    with in_background(TRAIN_NET, *command) as process:
        wait_until(lambda: Path("waits").exists() and Path("waits").read_text())
        descendants = process.children(recursive=True)
        os.kill({"group": -process.pid, "launcher": process.pid}.get(whom, int(Path("waits").read_text())), number)
        assert process.wait(60) == 128 + number
    assert len(descendants) >= 2 * num_procs
    wait_until(lambda: not any(map(is_alive, descendants)))
    printed = Path("printed.txt").read_text()
    (step,) = map(int, re.findall(r"A signal stopped the run after step (\d+) of 20", printed))
    # A rank that had gone past the end of step 7 when its signal came has not asked in time.
    assert step in ([7] if num_procs == 1 else [8] if whom == "rank 1" else [7, 8])
    assert "Traceback" not in printed
    assert os.listdir("output/toy/checkpoints") == [f"step_{step:08}.pth"]
    if whom == "group":
        assert f"Resuming at step {step}" in train_net(*command)
        train_net(*command, "OUTPUT_DIR", "undisturbed")
        assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.slow
def test_one_interrupt_saves_though_the_reader_of_the_output_is_gone_and_a_plugin_has_forked():
    hooks = json.dumps(["forks", sabotage("wait", step=7, marker="waits")[1]])
    command = [sys.executable, TRAIN_NET, "--config", TOY, "HOOKS", hooks]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True) as process:
        try:
            wait_until(lambda: Path("waits").exists() or process.poll() is not None)
            assert process.poll() is None, process.stdout.read()
            process.stdout.close()
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert Path("output/toy/checkpoints/step_00000007.pth").exists()


@pytest.mark.slow
def test_three_processes_resume_bit_for_bit_though_the_order_of_a_sum_matters():
    command = ("--config", TOY, *NOISY, "--num-procs", 3, "SOLVER.IMS_PER_BATCH", 7, "SOLVER.MAX_ITER", 8)
    command += sabotage("terminate", step=3, marker="sent")
    train_net(*command, status=143)
    train_net(*command)
    train_net(*command, "OUTPUT_DIR", "undisturbed")
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.parametrize("step", [2, 13])
def test_what_a_hook_has_frozen_or_thawed_stays_so_on_resuming(toy, step):
    @HOOKS.register("freezes_at_first")
    class FreezesAtFirst(Hook):
        def before_run(self, runner):
            runner.model.head.requires_grad_(False)

        def before_train_epoch(self, runner):
            runner.model.backbone.requires_grad_(runner.epoch >= 1)
            runner.model.norm.train(runner.epoch >= 1)
            if runner.epoch == 2:
                runner.model.head.requires_grad_(True)

    settings = (*NOISY, "HOOKS", ["freezes_at_first", sabotage("terminate", step=step, marker="sent")[1]])
    with pytest.raises(KeyboardInterrupt):
        train(toy(*settings))
    train(toy(*settings))
    train(toy(*settings, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.parametrize("interval", [1, 3])
def test_a_run_that_is_shortened_to_the_step_it_stopped_at_is_evaluated_there(toy, interval):
    settings = (*sabotage("terminate", step=8, marker="sent"), "LOG_INTERVAL", interval)
    with pytest.raises(KeyboardInterrupt):
        train(toy(*settings))
    settings += ("SOLVER.MAX_ITER", 8)
    assert train(toy(*settings)) == train(toy(*settings, "OUTPUT_DIR", "short"))
    assert "Evaluation at step 8" in Path("output/toy/log.txt").read_text()
    assert [line["iter"] for line in metrics()] == [line["iter"] for line in metrics("short")]
    assert losses() == losses("short")


@pytest.mark.parametrize("step", [10, 20])
def test_a_signal_cuts_an_evaluation_short_which_is_done_on_resuming(toy, step):
    hooks = ["swaps_weights", sabotage("terminate", step=step, event="before_eval", marker="sent")[1]]
    cfg = toy(*NOISY, "SOLVER.CHECKPOINT_PERIOD", 100, "HOOKS", hooks)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt, match=f"after step {step}"):
        train(cfg)
    assert max(losses()) < step
    assert signal.getsignal(signal.SIGTERM) == handler
    assert train(cfg) == train(toy(*NOISY, "HOOKS", hooks, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.slow
@pytest.mark.parametrize("num_procs", [1, 2])
def test_a_second_interrupt_exits_at_once_even_from_inside_native_code(num_procs):
    stuck = sabotage("hang", step=3, marker="hangs")
    with in_background(TRAIN_NET, *WITH_WORKERS, "--num-procs", num_procs, *stuck) as process:
        wait_until(Path("hangs").exists)
        descendants = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        with pytest.raises(Exception, match="timeout"):
            process.wait(1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    wait_until(lambda: not any(map(is_alive, descendants)))


@pytest.mark.slow
def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock_with_its_workers(toy):
    stuck = sabotage("hang", step=8, marker="hangs")
    with in_background(TRAIN_NET, "--config", TOY, "DATALOADER.NUM_WORKERS", 1, *stuck) as process:
        wait_until(has_printed("step 7/20"))
        wait_until(Path("hangs").exists)
        with pytest.raises(UserError, match=f"in use by another run: process {process.pid} on"):
            train(toy(*stuck))
        assert list(losses()) == list(range(1, 8))
        workers = process.children()
        try:
            for worker in workers:
                worker.suspend()
            process.kill()
            train(toy(*stuck))
        finally:
            for worker in filter(is_alive, workers):
                worker.kill()
    assert list(losses()) == list(range(1, 21))
    assert not Path("output/toy/.lock").exists()
