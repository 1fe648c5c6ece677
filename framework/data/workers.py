"""The worker processes that make batches."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import torch
from torch.utils.data import DataLoader, Dataset

from framework.data.collate import new_tensor
from framework.data.packing import pack, unpack
from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.seeding import keeping_random_state
from framework.signals import forking_workers
from framework.structures import Batch

# A batch whose targets are a layout, and the buffer that they are packed in.
_Result = tuple[Batch, torch.Tensor] | UserError


class _Jobs(Dataset[_Result]):
    def __init__(self, make: Callable[[BatchPlan], Batch]) -> None:
        self._make = make

    def __getitem__(self, plan: BatchPlan) -> _Result:
        try:
            batch = self._make(plan)
            buffer, layout = pack(batch.targets, new_tensor)
            return _with_targets(batch, layout), buffer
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
    """`count` processes that last until `close`. With none, batches are made on the caller's thread.

    `is_exact` says that `make` uses neither the global generators nor floats.
    """

    def __init__(self, make: Callable[[BatchPlan], Batch], count: int, is_exact: bool = False) -> None:
        self.count = count
        self._make, self._is_exact = make, is_exact
        self._sampler = _Plans()
        self._loader: DataLoader[_Result] | None = None

    def load(self, plans: Iterable[BatchPlan]) -> Iterator[Batch]:
        """The batches, in order. The workers start on them at once, and drop any earlier request."""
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
        with forking_workers() as self._loader.worker_init_fn:
            return map(_received, iter(self._loader))

    def close(self) -> None:
        """A DataLoader ends its workers once nothing refers to its iterator."""
        self._loader = None

    def _make_as_a_worker(self, plan: BatchPlan) -> Batch:
        """A worker has one thread, and a sum of floats depends on how many share it."""
        with keeping_random_state(), ExitStack() as undo:
            if (threads := torch.get_num_threads()) > 1:
                undo.callback(torch.set_num_threads, threads)
                torch.set_num_threads(1)
            return self._make(plan)


def _received(result: _Result) -> Batch:
    if isinstance(result, UserError):
        raise result
    batch, buffer = result
    return _with_targets(batch, unpack(buffer, batch.targets))


def _with_targets(batch: Batch, targets: object) -> Batch:
    changed = Batch(batch.images, targets, batch.size, batch.weight)
    changed.damaged = batch.damaged
    return changed
