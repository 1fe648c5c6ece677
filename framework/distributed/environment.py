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


def cores_per_process(local_world_size: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_world_size)
