"""The `Placement` of a process: its rank, its host, and where rank 0 listens."""

import os
import zlib
from dataclasses import dataclass

from framework.errors import UserError


@dataclass(frozen=True)
class Placement:
    """Holds what a launcher tells a process. MASTER_ADDR and MASTER_PORT override `address` and `port`.

    Attributes:
        address, port: where rank 0 listens.
        cores: how many the platform gives this process, or 0 for an equal share of the host's.
        has_own_gpus: whether the platform shows this process only the GPUs that are meant for it.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    address: str = ""
    port: int = 29500
    cores: int = 0
    has_own_gpus: bool = False


def number(variable: str, default: int | None = None) -> int:
    """Reads an integer from an environment variable."""
    try:
        return int(os.environ.get(variable, "" if default is None else default))
    except ValueError:
        raise UserError(f"{variable} is {os.environ.get(variable)!r} in the environment, not a whole number.") from None


def port_for(job: str) -> int:
    """Derives a port from a job's id, so that its processes agree on it. It lies below the ephemeral ports."""
    return 15000 + zlib.crc32(job.encode()) % 14000
