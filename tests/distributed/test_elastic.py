"""Runs whose number of processes changes."""

import json
import re
import socket
from pathlib import Path

import pytest
import torch

from framework import train
from framework.checkpoint.resume import first_world_size, saved_record
from framework.distributed import comm
from framework.errors import UserError
from tests.processes import has_printed, in_background, is_alive, wait_until
from tests.runs import TOY, TRAIN_NET, config, final_weights, losses, metrics, python, sabotage, train_net

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def seen(folder):
    """Each step's images, by their checksums, in the order of the ranks."""
    lines = [json.loads(line) for file in sorted(Path(folder).glob("seen_*")) for line in file.read_text().splitlines()]
    return {step: [total for at, totals in lines if at == step for total in totals] for step in range(1, 21)}


@pytest.mark.slow
def test_from_two_processes_to_one_to_three_a_run_sees_the_same_images_and_learns_the_same(toy):
    settings = ("INPUT.TRAIN_TRANSFORMS", "[toy_flip, color_jitter]", "HOOKS", "records_images")
    for num_procs, steps in ((2, 7), (1, 13), (3, 20)):
        train_net("--config", TOY, "--num-procs", num_procs, *settings, "SOLVER.MAX_ITER", steps)
    train(toy(*settings, "OUTPUT_DIR", "one"))
    assert seen("output/toy") == seen("one")
    assert sum(map(len, seen("one").values())) == 4 * 21
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_torchrun_restarts_a_failed_run_and_each_rank_gets_its_own_hook_state_back():
    hooks = ["own_tally", sabotage("kill", step=8, rank=1, marker="killed")[1]]
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1)
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    result = python(*launcher, *address, TRAIN_NET, "--config", TOY, "HOOKS", json.dumps(hooks), env=LOOPBACK)
    assert result.returncode == 0, result.stdout
    assert "Resuming at step" in result.stdout
    assert [line["iter"] for line in metrics()] == list(range(1, 21))
    # Of 21 images in batches of 5, rank 0 takes 13 an epoch.
    assert [Path(f"tally_{rank}").read_text() for rank in range(2)] == ["52", "32"]


@pytest.mark.real_data
def test_a_node_joins_and_is_killed_and_the_run_finishes_with_each_step_logged_once(real_data):
    port, steps = free_port(), 60
    settings = ("LOG_INTERVAL", 1, "SOLVER.MAX_ITER", steps, "SOLVER.CHECKPOINT_PERIOD", 5, "SOLVER.PRECISION", "fp32")
    # At the recipe's rate, the rounding of a split batch grows a thousandfold over these steps.
    settings += ("MODEL.DEVICE", "cpu", "SOLVER.BASE_LR", 2e-5)

    def agent(is_host):
        return in_background(
            *("-m", "torch.distributed.run", "--nnodes", "1:2", "--nproc-per-node", 1, "--max-restarts", 3),
            *("--rdzv-backend", "c10d", "--rdzv-id", "test", "--rdzv-endpoint", f"127.0.0.1:{port}"),
            *(
                "--local-addr",
                "127.0.0.1",
                "--rdzv-conf",
                f"last_call_timeout=1,keep_alive_interval=1,is_host={is_host}",
            ),
            *(TRAIN_NET, "--config", "cifar10_cnn", real_data / "cifar10", "--batch-size", 16, *settings),
            *("PLUGINS", TOY.with_name("toy_plugin.py"), "HOOKS", "dawdles"),
            log=f"agent_{is_host}.txt",
            env={**LOOPBACK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )

    log = Path("output/cifar10_cnn/log.txt")
    with agent(1) as first:
        wait_until(has_printed("step 2/", "agent_1.txt"))
        with agent(0) as second:
            wait_until(lambda: log.read_text().partition("Processes: 2")[2].count(" step ") > 8)
            workers = second.children(recursive=True)
            for process in (second, *workers):
                process.kill()
        Path("hurry").touch()
        assert first.wait(240) == 0
    assert not any(map(is_alive, workers))
    assert re.findall(r"Processes: (\d)", log.read_text()) == ["1", "2", "1"]
    assert [line["iter"] for line in metrics("output/cifar10_cnn")] == list(range(1, steps + 1))
    train(
        config(
            "cifar10_cnn",
            *settings,
            "DATASETS.ROOT",
            real_data / "cifar10",
            "SOLVER.IMS_PER_BATCH",
            16,
            "OUTPUT_DIR",
            "one",
        )
    )
    assert losses("output/cifar10_cnn") == pytest.approx(losses("one"), abs=1e-3)


@pytest.mark.slow
def test_a_rank_whose_torchrun_is_killed_saves_and_ends():
    launcher = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", free_port())
    with in_background(*launcher, TRAIN_NET, "--config", TOY, *sabotage("wait", step=7, marker="waits")) as agent:
        wait_until(Path("waits").exists)
        ranks = agent.children(recursive=True)
        agent.kill()
        agent.wait()
    wait_until(lambda: not any(map(is_alive, ranks)), 60)
    assert Path("output/toy/checkpoints/step_00000007.pth").exists()


def test_a_restart_before_the_first_checkpoint_keeps_the_first_global_batch(toy, monkeypatch):
    cfg = toy("SOLVER.SCALE_WITH_WORLD_SIZE", "batch")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setattr(comm, "run_on_rank0", lambda function: function())
    sizes = []
    for launch, world_size in (("a", 2), ("a", 1), ("b", 3)):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", launch)
        monkeypatch.setattr(comm, "world_size", lambda size=world_size: size)
        sizes.append(first_world_size(cfg, None))
    assert sizes == [2, 2, 3]


def test_a_checkpoint_on_another_hosts_own_disk_does_not_mean_starting_over(toy, monkeypatch):
    monkeypatch.setattr(comm, "all_gather_object", lambda newest: [newest, 500])
    with pytest.raises(UserError, match=r"Rank 1 has a checkpoint of step 500 .* rank 0 cannot see"):
        saved_record(toy())
