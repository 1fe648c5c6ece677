"""Reads mpirun's variables: Open MPI's, MPICH's or Intel MPI's. The ranks still talk over gloo or NCCL."""

import os

from framework.distributed.cores import quota_cores, usable_cores
from framework.distributed.placement import Placement, number, port_for

_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # srun sets the first two alone
)


def placement() -> Placement | None:
    names = next((names for names in _VARIABLES if os.environ.keys() >= set(names)), None)
    if names is None:
        return None
    rank, size, local_rank, local_size = map(number, names)
    is_one_host = size == local_size
    job = os.environ.get("PMIX_NAMESPACE") or (str(os.getppid()) if is_one_host else "")
    # mpirun may have bound this process to its share of the cores already.
    cores = max(1, min(usable_cores(), (quota_cores() or os.cpu_count() or 1) // local_size))
    return Placement(rank, size, local_rank, local_size, "127.0.0.1" if is_one_host else "", port_for(job), cores)
