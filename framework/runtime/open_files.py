"""Raises the limit on the number of files that this process may have open."""

import sys

_WANTED_OPEN_FILES = 8192


def raise_open_file_limit() -> None:
    """Raises the limit, often 256 or 1,024: each tensor on its way from a worker holds a file descriptor."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
