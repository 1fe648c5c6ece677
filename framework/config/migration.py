"""Translates the keys of earlier releases, wherever they are set: in a file, a stored config, a command or Python."""

from collections.abc import Mapping
from typing import Any, get_args

from framework.config.keys import CpuKernel
from framework.config.values import convert


def migrate_key(section: Mapping[str, Any], prefix: str, name: str, value: Any) -> tuple[str, Any]:
    """Returns the name and value to set in `section`, whose keys start with `prefix`. Raises ValueError if invalid."""
    if (prefix, name) != ("MODEL.", "WINOGRAD"):
        return name, value
    # It switches that one kernel, and leaves the others as they are.
    every, current = list(get_args(CpuKernel)), section["CPU_KERNELS"]
    was_on, is_on = every if current in (True, None) else current or [], convert(value, bool)
    kernels = [kernel for kernel in every if (is_on if kernel == "winograd" else kernel in was_on)]
    return "CPU_KERNELS", True if kernels == every else kernels
