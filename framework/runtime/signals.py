"""The signals that ask a run to save and stop."""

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
_undoings: list[Callable[[], object]] = []


def _undo_in_child() -> None:
    while _undoings:
        _undoings.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_in_child)


@contextmanager
def _undone_after(undo: Callable[[], object]) -> Iterator[None]:
    _undoings.append(undo)
    try:
        yield
    finally:
        if undo in _undoings:
            _undoings.remove(undo)
            undo()


@contextmanager
def record_stop_signals() -> Iterator[list[int]]:
    """Yields the list of those received, to which each is added. A second Ctrl-C raises as usual."""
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

    with _undone_after(restore):
        yield received


@contextmanager
def exit_on_second_interrupt() -> Iterator[None]:
    """On a thread, since Python's handlers do not run while the main one waits inside a collective or a kernel."""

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
    with writer, _undone_after(lambda: signal.set_wakeup_fd(earlier)):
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
    """Yields what each worker that is started in the block has to call first.

    A signal to the whole group must not kill the workers under a run that has its step to finish. So they are born
    with these signals blocked, and end only when their parent tells them to, or is gone.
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
