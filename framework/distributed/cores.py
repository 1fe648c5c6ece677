"""Counts the CPU cores that this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The variable in which a sweep gives each of its runs a share of the cores.
CORES_VARIABLE = "_VISIONRIG_CORES"

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Returns the cores of this process's affinity mask, or its container's CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, quota_cores() or allowed, int(os.environ.get(CORES_VARIABLE, allowed)))


def quota_cores() -> int | None:
    """Returns the tightest CPU quota of this process's cgroup and its parents, rounded up, or None if there is none."""
    quotas = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # cgroup v2 names no controllers, and keeps the quota and its period in one file.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(path.lstrip("/"))
        for folder in (own, *own.parents):
            # A container sees only some of these folders. With no quota, v2 says "max", and v1 -1.
            with suppress(OSError, ValueError):
                text = " ".join((_CGROUPS / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)
