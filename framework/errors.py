"""Defines UserError, prints failures, and has the phrases that error messages share."""

import difflib
import errno
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from framework.credentials.masking import mask_text


class UserError(Exception):
    """A mistake in the user's config, data or weights. A command prints it without a traceback, and exits 2."""

    def __str__(self) -> str:
        return mask_text(super().__str__())


class Interrupted(KeyboardInterrupt):
    """Raised when a signal has stopped a run cleanly. `status` is the shell's exit status for that signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming_a_full_disk(folder: object) -> Iterator[None]:
    """Turns a full disk inside the block into a UserError. It names `folder` if the OSError names no file."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") == "multiprocessing":  # whose locks are files in /dev/shm
            raise too_little_shared_memory("for their queues", error) from None
        raise UserError(
            f"The disk is full: {error.filename or folder} cannot be written to ({error.strerror}). The checkpoints "
            "saved so far are whole. Free some space, and run the same command again."
        ) from None


def too_little_shared_memory(purpose: str, error: Exception) -> UserError:
    return UserError(
        f"The workers have too little shared memory {purpose} ({error}). "
        "Enlarge /dev/shm (in Docker: --shm-size 8g), or set DATALOADER.NUM_WORKERS 0."
    )


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether an allocation failed. PyTorch has a class for this only on GPUs, so the text is checked too."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(phrase in str(error) for phrase in phrases)


def is_out_of_resources(error: Exception) -> bool:
    """Returns whether the disk or the memory is full. A plugin lets such an error through, for the run to explain."""
    return is_disk_full(error) or is_out_of_memory(error)


@contextmanager
def flushed(stream: TextIO) -> Iterator[None]:
    """Flushes `stream` after the block. If its pipe is broken, discards its output from then on.

    Ctrl-C also ends a `| tee`, and the run still has to save its checkpoint.
    """
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def print_failure(error: BaseException) -> int:
    """Prints what ended a command, and returns its exit status."""
    with flushed(sys.stdout):
        pass
    if isinstance(error, UserError):
        text, status = f"error: {error}\n", 2
    elif isinstance(error, Interrupted):
        text, status = f"{error}\n", error.status
    elif isinstance(error, KeyboardInterrupt):
        text, status = "Interrupted.\n", 130
    else:
        text, status = "".join(traceback.format_exception(error)), 1
    # One write, so that another process's output cannot land inside it.
    with flushed(sys.stderr):
        sys.stderr.write(mask_text(text))
    return status


def suggest(name: str, valid: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that suggests the valid names closest to `name`, or lists them if none is close."""
    by_lower = {candidate.lower(): candidate for candidate in valid}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    if name.lower() in by_lower:
        near = near[:1]
    if near:
        return f"Did you mean {' or '.join(prefix + by_lower[match] for match in near)}?"
    return f"Valid names: {some_of(by_lower.values(), 20)}." if by_lower else "There are none."


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Joins the first `limit` items and counts the rest: `a, b, c and 7 more`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
