"""The worker processes that make batches."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from framework.data.loader.packing import pack
from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.runtime.seeding import preserve_random_state
from framework.runtime.shared_memory import new_tensor
from framework.runtime.signals import shield_workers
from framework.structures import Batch

_Result = Batch | UserError


class _Jobs(Dataset[_Result]):
    def __init__(self, make: Callable[[BatchPlan], Batch]) -> None:
        self._make = make

    def __getitem__(self, plan: BatchPlan) -> _Result:
        try:
            return self._make(plan).map_streams(lambda each: each.holding(each.images, pack(each.targets, new_tensor)))
        except UserError as error:
            return error  # if raised, its message would come back wrapped in a traceback


class _Plans:
    """A sampler whose content can be replaced while the workers live on."""

    plans: Iterable[BatchPlan] = ()

    def __iter__(self) -> Iterator[BatchPlan]:
        return iter(self.plans)


def _as_it_is(batch: object) -> object:
    return batch


class Workers:
    """Makes batches in `count` processes that last until `close`. With none, batches are made on the caller's thread.

    `is_exact` says that `make` uses neither the global generators nor floats.
    """

    def __init__(self, make: Callable[[BatchPlan], Batch], count: int, is_exact: bool = False) -> None:
        self.count = count
        self._make, self._is_exact = make, is_exact
        self._sampler = _Plans()
        self._loader: DataLoader[_Result] | None = None
        self._shut_down: Callable[[], object] | None = None

    def load(self, plans: Iterable[BatchPlan]) -> Iterator[Batch]:
        """Returns the batches, in order. Those from a worker have their targets Packed.

        The workers start on them at once, and drop any earlier request.
        """
        if self.count == 0:
            return map(self._make if self._is_exact else self._make_as_a_worker, plans)
        if self._loader is None:
            self._loader = DataLoader(
                _Jobs(self._make),
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_as_it_is,
                num_workers=self.count,
                persistent_workers=True,
                # Forked workers share the index, and have the plugins imported.
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),  # keeps the loader from drawing on the global one
            )
        self._sampler.plans = plans
        with shield_workers() as self._loader.worker_init_fn:
            results: Any = iter(self._loader)
        # Also if this is dropped in a reference cycle. Collected along with it, each worker would take five seconds.
        self._shut_down = self._shut_down or weakref.finalize(self, results._shutdown_workers)
        return map(self._received, results)

    def close(self) -> None:
        """Ends the workers. `load` starts new ones."""
        if self._shut_down:
            self._shut_down()
        self._loader = self._shut_down = None

    def _received(self, result: _Result) -> Batch:
        """Raises a worker's error. As a method, it keeps the workers alive while their batches are iterated over."""
        if isinstance(result, UserError):
            raise result
        return result

    def _make_as_a_worker(self, plan: BatchPlan) -> Batch:
        """Makes a batch on one thread, as a worker does: a sum of floats depends on how many share it."""
        with preserve_random_state(), ExitStack() as undo:
            if (threads := torch.get_num_threads()) > 1:
                undo.callback(torch.set_num_threads, threads)
                torch.set_num_threads(1)
            return self._make(plan)
