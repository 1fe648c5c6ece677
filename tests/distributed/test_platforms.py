"""srun's variables, a real mpirun, and the keys of the process group."""

import os
import subprocess
import sys

import pytest

from framework import UserError, train
from framework.distributed.environment import placement
from framework.distributed.platforms.slurm import first_node
from tests.runs import STACKED, TOY, TRAIN_NET, assert_equals_one_process, config, sabotage, train_net, train_on_hosts

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_STEP_NODELIST": "n[08-09,20]",
}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in (("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "1"))}
OPEN_MPI["OMPI_COMM_WORLD_LOCAL_SIZE"] = "2"
SAGEMAKER = {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (9, 10, 1, 2, "n08")),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1, 0, 1, "")),  # a batch script
        (SRUN | {"RANK": "2", "WORLD_SIZE": "3", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "3"}, (2, 3, 2, 3, "")),
        (SRUN | {"PMI_RANK": "9", "PMI_SIZE": "10"}, (9, 10, 1, 2, "n08")),
        (SRUN | OPEN_MPI, (3, 4, 1, 2, "")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, (1, 2, 1, 2, "127.0.0.1")),
        (SAGEMAKER, (1, 2, 0, 1, "algo-1")),
        (SAGEMAKER | OPEN_MPI, (3, 4, 1, 2, "algo-1")),
    ],
)
def test_the_innermost_launcher_gives_the_ranks(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    here = placement()
    assert (here.rank, here.world_size, here.local_rank, here.local_world_size, here.address) == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("n[10,20]", "n10"),
        ("gpu-[001-004],b", "gpu-001"),
        ("b2,a[1-2]", "b2"),
        ("r[1-2]n[03,5]x", "r1n03x"),
    ],
)
def test_the_first_node_of_a_compressed_list(nodes, first):
    assert first_node(nodes) == first


@pytest.mark.slow
def test_two_processes_with_sruns_variables_train_as_one(toy):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0", "GLOO_SOCKET_IFNAME": "lo"}
    tasks = [(("--config", TOY), step | {"SLURM_PROCID": rank, "SLURM_NODEID": rank}) for rank in "01"]
    assert "(global, 2 proc)" in train_on_hosts(*tasks)[0]
    assert_equals_one_process(toy("OUTPUT_DIR", "one"))


@pytest.mark.mpi
def test_mpirun_trains_as_one_process_does(toy):
    local = ["--mca", "oob_tcp_if_include", "lo", "-x", "GLOO_SOCKET_IFNAME=lo", "--bind-to", "none"]
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", "2", sys.executable, TRAIN_NET]
    result = subprocess.run([*command, "--config", TOY], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "(global, 2 proc)" in result.stdout
    assert_equals_one_process(toy("OUTPUT_DIR", "one"))


def test_mpi_on_several_hosts_asks_for_the_address(toy, monkeypatch):
    for name, value in OPEN_MPI.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(UserError, match="-x MASTER_ADDR"):
        train(toy())


@pytest.mark.slow
def test_a_process_that_hangs_ends_the_run_at_the_timeout():
    hang = sabotage("sleep", rank=1)
    printed = train_net("--config", TOY, "--num-procs", 2, "DISTRIBUTED.TIMEOUT", 10, *hang, status=1, timeout=100)
    assert "Timed out waiting 10000ms" in printed


@pytest.mark.parametrize(
    ("backend", "message"), [("nccl", "needs NVIDIA GPUs"), ("smddp", "SageMaker's PyTorch images")]
)
def test_a_backend_that_cannot_run_here_is_refused(toy, monkeypatch, backend, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=message):
        train(toy("DISTRIBUTED.BACKEND", backend))


STAND_IN = """
import torch.distributed as dist

def make(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)

def refuse(*arguments, **options):
    raise RuntimeError("smddp allows no second process group")

dist.Backend.register_backend("smddp", make, devices="cpu")
dist.new_group = refuse
"""


@pytest.mark.slow
def test_smddp_is_imported_and_gets_no_second_group(tmp_path):
    """SageMaker's library runs only there. This stand-in is gloo under its name, with its one restriction."""
    package = tmp_path / "smdistributed" / "dataparallel" / "torch"
    package.mkdir(parents=True)
    (package / "torch_smddp.py").write_text(STAND_IN)
    keys = ("DISTRIBUTED", "{BACKEND: smddp, STRATEGY: fsdp}")
    train_net("--config", STACKED, "--num-procs", 2, *keys, env={"PYTHONPATH": str(tmp_path)})
    assert_equals_one_process(config(STACKED, "OUTPUT_DIR", "one"))
