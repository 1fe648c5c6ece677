"""The training loop. It takes a batch, calls the step function, and calls the hooks."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.derived import output_dir, run_length
from framework.config.node import Config
from framework.data.loader.prefetcher import InlinePrefetcher, Prefetcher
from framework.distributed import comm
from framework.distributed.build import make_strategy
from framework.distributed.dtensor import unshard
from framework.engine.hook import Hook, listeners, priority_value, warn_of_unknown_events
from framework.engine.updater import StepFunction, Updater
from framework.engine.vote import Requests, Vote
from framework.errors import Interrupted, UserError, naming_a_full_disk
from framework.runtime import log
from framework.runtime.seeding import reseed
from framework.runtime.signals import record_stop_signals
from framework.solver.build import make_precision
from framework.solver.cudnn import configure_kernels
from framework.structures import Batch


class Runner:
    """Trains `model` for the length that `cfg` gives.

    Attributes:
        iter: the steps done before this one.
        steps_done: the same until the weights are updated, and then one more.
        epoch: the epochs done before this one.
        model: the model itself, never a wrapper around it.
        step: the step function. If it has a state, that is saved with the hooks'.
        batch: this step's (images, targets).
        losses: this step's losses on this process, by name.
        step_started, data_seconds: when this step asked for its batch, and how long it waited.
        results: the latest evaluation's.
        is_mid_step: the weights are updated, but the step is not yet evaluated and logged. A run can resume there.
        should_save: some process has asked for a checkpoint of this step.
    """

    def __init__(
        self,
        model: nn.Module,
        train_step: StepFunction,
        cfg: Config,
        device: torch.device | str,
        optimizer: Optimizer,
        scheduler: Any,
        logger: logging.Logger | None = None,
    ) -> None:
        self.cfg = cfg
        self.device = torch.device(device)
        strategy = make_strategy(cfg, model, self.device)
        self.model = strategy.bare
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.logger = logger or log.logger
        self.rank, self.world_size = comm.rank(), comm.world_size()
        self.precision = make_precision(cfg, self.device)

        self.iter = self.steps_done = self.epoch = self.max_iters = self.iters_per_epoch = 0
        self.batch: Any = None
        self.losses: dict[str, Tensor] = {}
        self.step_started = self.data_seconds = 0.0
        self.results: dict[str, float | None] = {}
        self.scalars: dict[str, SupportsFloat] = {}
        self.hooks: list[Hook] = []
        self.is_mid_step = self.should_save = False

        self._updater = Updater(strategy, train_step, optimizer, self.precision, cfg)
        self.scaler = self._updater.scaler
        self._seed = cfg.SEED
        self._priorities: list[int] = []
        self._listeners: dict[str, list[Callable[[Runner], None]]] = {}
        self._stop_requested = self._stopping = self._save_requested = False
        self._received: list[int] = []
        self._signal = 0
        self._vote = Vote()
        self.step = train_step
        if isinstance(train_step, Hook):
            self.register_hook(train_step, train_step.priority)

    def register_hook(self, hook: Hook, priority: int | str = "NORMAL") -> None:
        """Lower priorities run first, and equal ones in the order of registration."""
        if any(hook is each for each in self.hooks):
            return
        warn_of_unknown_events(hook)
        value = priority_value(priority)
        place = sum(other <= value for other in self._priorities)
        self.hooks.insert(place, hook)
        self._priorities.insert(place, value)
        self._listeners.clear()

    def add_scalar(self, name: str, value: SupportsFloat) -> None:
        """Logs a number at this step. A tensor stays on its device until the next line is written."""
        self.scalars[name] = unshard(value.detach()) if isinstance(value, Tensor) else value

    def request_stop(self) -> None:
        """Ends the run after this step, as if it were the last. If only some processes ask, it may be the next."""
        self._stop_requested = True

    def request_save(self) -> None:
        """Has a checkpoint written after this step or, if only some processes ask, after the next."""
        self._save_requested = True

    @property
    def is_stop_pending(self) -> bool:
        """Whether this process has asked for a stop that has yet to act."""
        return self._stop_requested and not self.finished

    @property
    def finished(self) -> bool:
        return self._stopping or self.steps_done >= self.max_iters

    def is_due(self, period: int) -> bool:
        """Whether the step just done ends a period, or the run. A period of 0 is an epoch."""
        return self.steps_done % (period or self.iters_per_epoch) == 0 or self.finished

    def run(self, iterator: Iterable[Any], iters_per_epoch: int) -> None:
        self.iters_per_epoch, self.max_iters = iters_per_epoch, run_length(self.cfg, iters_per_epoch)
        batches = iterator if isinstance(iterator, Prefetcher) else InlinePrefetcher(iterator, self.device)
        with naming_a_full_disk(output_dir(self.cfg)), configure_kernels(self.cfg, self.device), ExitStack() as cleanup:
            self._received = cleanup.enter_context(record_stop_signals())
            for owner in (batches, *self.hooks):
                cleanup.callback(getattr(owner, "close", lambda: None))
            self.model.train()
            self.notify("at_restore")
            self.iter, self.epoch = self.steps_done, (self.steps_done - self.is_mid_step) // iters_per_epoch
            self.notify("before_run")
            self.call("at_start")
            batches.seek(self.steps_done)
            if hasattr(self.scheduler, "seek"):
                self.scheduler.seek(self.steps_done, self.max_iters)
            if self.is_mid_step:
                self._end_step()
            while not self.finished:
                self._train_step(batches)
                self._end_step()
            # The hooks get the weights that the final file will hold, and what they do to them is in it.
            for event in ("at_weights_wanted", "after_run", "at_finish", "at_weights_released"):
                self.call(event)

    def _train_step(self, batches: Prefetcher) -> None:
        self.epoch, place = divmod(self.iter, self.iters_per_epoch)
        reseed(self._seed, "step", self.iter, self.rank, device=self.device)
        if place == 0:
            self.call("before_train_epoch")
        self.batch = None  # frees the last batch before the next is converted
        self.batch = batch = self._next(batches)
        self.call("before_train_iter")
        if self.batch is not batch:
            self.batch = batch.holding(*self.batch)
        self.losses = self._updater.backward(self.batch)
        self.call("after_backward")
        self._updater.update()
        self.steps_done += 1
        self.call("after_train_iter")
        self._obey(self._vote.without_waiting(self._requests()))
        self.iter = self.steps_done
        if self.scheduler is not None:
            self.scheduler.step()
        if self.is_due(0):
            self.notify("after_train_epoch")

    def _end_step(self) -> None:
        """The default hooks' stages. They come after every other event, whatever the priorities are."""
        self.is_mid_step = True
        self.call("at_evaluate")
        self.call("at_log")
        self.is_mid_step = False
        self.call("at_save")
        if self.should_save:
            self._save_requested = False
        if self._signal and not self.finished:
            self.stop_if_signalled()

    def _next(self, batches: Prefetcher) -> Batch:
        self.step_started = time.perf_counter()
        # A second try begins a new pass over an iterable that holds one epoch.
        batch = next(batches, None) or next(batches, None)
        if batch is None:
            raise UserError(f"The iterator ended after {self.iter} of the run's {self.max_iters} steps.")
        self.data_seconds = time.perf_counter() - self.step_started
        return batch

    def call(self, event: str) -> None:
        """Calls the method `event` of every hook that has one."""
        if event not in self._listeners:
            self._listeners[event] = listeners(self.hooks, event)
        for listener in self._listeners[event]:
            listener(self)

    def notify(self, event: str) -> None:
        """`call`, after which the processes agree on what any of them was asked for."""
        self.call(event)
        self._obey(self._vote.now(self._requests()))

    def stop_if_signalled(self) -> None:
        """Every process calls this. If any has had a signal, the run is saved, and all raise."""
        self._signal = self._vote.now(self._requests()).signal
        if not self._signal:
            return
        self.call("at_interrupt")
        comm.barrier()  # a launcher ends rank 0, still writing, once another has exited
        raise Interrupted(
            f"A signal stopped the run after step {self.steps_done} of {self.max_iters}. "
            "The same command continues it.",
            self._signal,
        )

    def _requests(self) -> Requests:
        return Requests(self._stop_requested, self._save_requested, self._received[0] if self._received else 0)

    def _obey(self, agreed: Requests) -> None:
        self._stopping, self.should_save, self._signal = bool(agreed.stop), bool(agreed.save), agreed.signal
