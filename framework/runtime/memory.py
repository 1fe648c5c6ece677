"""Tunes how this process allocates memory: huge pages, and glibc's malloc."""

import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_IS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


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
