"""Settings of the process itself."""

import ctypes
import functools
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_WANTED_OPEN_FILES = 8192
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_IS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def raise_open_file_limit() -> None:
    """Each tensor on its way from a worker holds a file descriptor, and many systems allow only 256 or 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def ask_for_huge_pages() -> None:
    """Has PyTorch ask Linux for 2 MiB pages. It reads this once, when it allocates its first tensor.

    Each step maps its activations afresh. In 4 KiB pages, that is millions of page faults for one large batch.
    """
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune_malloc() -> None:
    """Has glibc reuse small and middling blocks, and return large ones to the system at once.

    Keeping the large ones too saves more page faults, but fragments the heap: it took coco_r18's peak
    memory up by two thirds.
    """
    is_users_choice = "MALLOC_MMAP_THRESHOLD_" in os.environ or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if _IS_GLIBC and not is_users_choice:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def return_free_memory() -> None:
    """By itself glibc returns only the top of its heap, so the holes that a large copy leaves stay resident."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def protect_forked_children() -> None:
    """Keeps the garbage collector of every forked child off the objects that it inherits.

    A child that frees a CUDA tensor aborts, and its parent's garbage may hold one. The collector is paused across the
    fork, since Python's own handlers run in the child before this one does.
    """
    was_enabled: list[bool] = []

    def pause() -> None:
        was_enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if was_enabled.pop():
            gc.enable()

    def freeze_and_resume() -> None:
        gc.freeze()
        resume()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=freeze_and_resume)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While millions of records are made, the garbage collector would go through them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
