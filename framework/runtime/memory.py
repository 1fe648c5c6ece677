"""Tunes how this process allocates memory: huge pages, and glibc's malloc."""

import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_IS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def ask_for_huge_pages() -> None:
    """Makes PyTorch ask Linux for 2 MiB pages. Call it before the first tensor is allocated.

    Each step maps its activations afresh. In 4 KiB pages, that is millions of page faults for one large batch.
    """
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune_malloc() -> None:
    """Makes glibc reuse small and medium blocks, and return large ones to the system at once.

    Keeping the large ones too saves more page faults, but fragments the heap: it took coco_r18's peak
    memory up by two thirds.
    """
    is_users_choice = "MALLOC_MMAP_THRESHOLD_" in os.environ or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if _IS_GLIBC and not is_users_choice:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def return_free_memory() -> None:
    """Returns the heap's free pages to the system. By itself glibc returns only those at the top."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
