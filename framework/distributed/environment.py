"""What the launcher's environment variables say about this process."""

import os
from dataclasses import dataclass

# The process group's init method, where the launcher is our own.
RENDEZVOUS = "_VISIONRIG_RENDEZVOUS"

_CLUSTER_VARIABLES = ("WORLD_SIZE", "SLURM_JOB_ID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SM_HOSTS")


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def placement() -> Placement:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return Placement(rank, world_size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def is_cluster_launch() -> bool:
    """Whether torchrun, Slurm, MPI or SageMaker started this process, even as the only one."""
    return any(name in os.environ for name in _CLUSTER_VARIABLES)


def torchrun_launch() -> str | None:
    """The id of the launch, if torchrun started this process. It stays the same through restarts."""
    return os.environ.get("TORCHELASTIC_RUN_ID")


def may_be_restarted() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def elastic_advice() -> str | None:
    """A warning where torchrun's settings would fail once the nodes change."""
    if may_be_restarted() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return (
            "On several nodes, or if one may join, restarts fail with these settings of torchrun. Give it "
            "--rdzv-backend c10d, with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in its environment."
        )
    return None


def cores_per_process(local_world_size: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_world_size)
