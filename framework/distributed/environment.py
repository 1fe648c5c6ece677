"""Reads this process's rank and host from the environment, whichever platform started it."""

import dataclasses
import os

from framework.distributed.cores import usable_cores
from framework.distributed.placement import Placement
from framework.distributed.platforms import mpi, sagemaker, slurm, torchrun

# The variable in which --num-procs passes the process group's init method to its ranks.
RENDEZVOUS = "_VISIONRIG_RENDEZVOUS"

# The innermost launcher first: srun may start torchrun or mpirun's daemons, and SageMaker may start either.
_PLATFORMS = (torchrun, mpi, slurm, sagemaker)
_CLUSTER_VARIABLES = ("WORLD_SIZE", "SLURM_JOB_ID", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SM_HOSTS")


def placement() -> Placement:
    """Returns this process's placement, from the innermost launcher, or that of a single process."""
    here = next(filter(None, (platform.placement() for platform in _PLATFORMS)), Placement())
    if not here.address and (host := sagemaker.placement()):
        return dataclasses.replace(here, address=host.address)
    return here


def has_launcher() -> bool:
    """Tells whether a launcher has started every process already. SageMaker by itself starts only one a host."""
    return any((here := each.placement()) and here.world_size > 1 for each in _PLATFORMS if each is not sagemaker)


def is_cluster_launch() -> bool:
    """Tells whether torchrun, Slurm, MPI or SageMaker started this process, even as the only one."""
    return any(name in os.environ for name in _CLUSTER_VARIABLES)


def cores_per_process(here: Placement) -> int:
    """Returns this process's share of its host's cores, within the container's CPU quota."""
    share = here.cores or usable_cores() // here.local_world_size
    return max(1, min(share, usable_cores()))
