"""Keeps Python's garbage collector from doing harm after a fork, or wasting time."""

import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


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


def import_without_gc(name: str) -> None:
    """Imports a module that needs PyTorch, and keeps the collector off its objects, which last until the exit."""
    if name not in sys.modules:
        with pause_gc():
            import_module(name)
            gc.freeze()


@contextmanager
def pause_gc() -> Iterator[None]:
    """Pauses the garbage collector, which would rescan millions of new records again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
