"""How the processes agree to stop or to save, without making every step wait for a collective."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from framework.distributed import comm


class Requests(NamedTuple):
    """Holds a process's requests, each 0 if it is not made. `signal` is the number of the signal that was received."""

    stop: int = 0
    save: int = 0
    signal: int = 0


class Vote:
    """Combines the processes' requests. Both methods are collective, and give every process the same answer.

    A process repeats its request until it is acted on.
    """

    def __init__(self) -> None:
        self._previous: Callable[[], Sequence[int]] | None = None
        self._granted = Requests()

    def now(self, own: Requests) -> Requests:
        """Waits for all processes, and returns what any of them asks for."""
        self._previous = None
        return Requests(*comm.all_reduce_max(*own))

    def without_waiting(self, own: Requests) -> Requests:
        """Returns what all processes ask for now, and what only some of them asked for at the previous call.

        The previous call's all-reduce has had a whole step to finish. Only a process that asks for something waits
        for this call's, to learn whether all the others ask too.
        """
        # The maximum of the negated requests gives the minimum.
        current, count = comm.start_all_reduce_max(*own, *(-each for each in own)), len(own)
        of_all = [-each for each in current()[count:]] if any(own) else Requests()
        of_any = self._previous()[:count] if self._previous else Requests()
        overdue = [0 if granted else asked for granted, asked in zip(self._granted, of_any, strict=True)]
        self._previous, self._granted = current, Requests(*map(max, of_all, overdue))
        return self._granted
