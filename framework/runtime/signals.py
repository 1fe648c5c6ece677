"""Handles the signals that ask a run to save and stop: SIGTERM, SIGUSR1 and Ctrl-C."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name))

_POLL_SECONDS = 0.2
_ORPHAN_GRACE_SECONDS = 30

# A plugin's forked child must not inherit our handling: it would ignore its pool's SIGTERM, and its Ctrl-C would
# count as this process's second.
_cleanups: list[Callable[[], object]] = []


def _undo_in_child() -> None:
    while _cleanups:
        _cleanups.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_in_child)


@contextmanager
def _undo_on_exit_or_fork(undo: Callable[[], object]) -> Iterator[None]:
    _cleanups.append(undo)
    try:
        yield
    finally:
        if undo in _cleanups:
            _cleanups.remove(undo)
            undo()


@contextmanager
def record_stop_signals() -> Iterator[list[int]]:
    """Yields a list, to which each stop signal is appended instead of acting. A second Ctrl-C raises as usual."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_main}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    with _undo_on_exit_or_fork(restore):
        yield received


@contextmanager
def exit_on_second_interrupt() -> Iterator[None]:
    """Makes a second Ctrl-C end the process at once.

    A thread watches for it, since Python's handlers do not run while the main thread is inside a collective or a
    kernel.
    """

    def watch() -> None:
        interrupts = 0
        with reader:
            while numbers := reader.recv(64):
                interrupts += numbers.count(signal.SIGINT)
                if interrupts > 1:
                    os._exit(128 + signal.SIGINT)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    with writer, _undo_on_exit_or_fork(lambda: signal.set_wakeup_fd(earlier)):
        yield


def stop_with_parent() -> None:
    """If the launcher is killed, asks this process to stop, and ends it if it has not done so in time."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def shield_workers() -> Iterator[Callable[[int], None]]:
    """Shields the data-loader workers started in the block from stop signals, and yields their `worker_init_fn`.

    A signal to the whole process group must not kill the workers while the run finishes its step. So they start with
    these signals blocked, and exit only when their parent terminates them or dies.
    """
    if not hasattr(signal, "sigtimedwait"):
        yield _ignore_interrupts
        return
    parent = os.getpid()

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS)
            if sent and (sent.si_signo, sent.si_pid) == (signal.SIGTERM, parent):
                break
        os._exit(0)

    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield lambda worker: threading.Thread(target=watch, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _ignore_interrupts(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
