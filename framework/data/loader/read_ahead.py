"""Taking an iterator's items on another thread."""

import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

_CLOSE_SECONDS = 5


class ReadAhead(Generic[T]):
    """An iterator that fetches the next item while the caller works on this one.

    An error is raised where its item would have come.
    """

    def __init__(self, source: Iterator[T]) -> None:
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._results: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()
        self._ended = False
        # A daemon, unlike an executor's thread: a source that is stuck must not keep a failed process alive.
        self._thread = threading.Thread(target=_serve, args=(source, self._requests, self._results), daemon=True)
        self._stop = weakref.finalize(self, self._requests.put, False)
        self._thread.start()
        self._requests.put(True)

    def __iter__(self) -> "ReadAhead[T]":
        return self

    def __next__(self) -> T:
        if self._ended:
            raise StopIteration
        result = self._results.get()
        if isinstance(result, BaseException):
            self._ended = True
            raise result
        self._requests.put(True)
        return result[0]

    def close(self) -> None:
        self._ended = True
        self._stop()
        self._thread.join(_CLOSE_SECONDS)


def _serve(source: Iterator[T], requests: SimpleQueue[bool], results: SimpleQueue[tuple[T] | BaseException]) -> None:
    try:
        while requests.get():
            results.put((next(source),))
    except BaseException as error:
        results.put(error)
    finally:
        # The error's traceback keeps this frame, which must not keep the source's workers.
        del source
