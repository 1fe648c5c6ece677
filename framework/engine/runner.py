"""The training loop. It takes a batch, calls the step function, and calls the hooks."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.derived import output_dir, run_length
from framework.config.node import Config
from framework.data.loader.prefetcher import InlinePrefetcher, Prefetcher
from framework.distributed import comm
from framework.distributed.build import make_strategy
from framework.distributed.device import synchronize
from framework.distributed.dtensor import local_shard, unshard
from framework.engine.hook import Hook, find_listeners, priority_value, warn_of_unknown_events
from framework.engine.metrics import MetricQueue, StepLosses
from framework.engine.stream_use import StreamUse
from framework.engine.train_step import NestedSteps
from framework.engine.updater import StepFunction, Updater
from framework.engine.vote import Requests, Vote
from framework.errors import Interrupted, UserError, naming_a_full_disk, suggest
from framework.registry import MODELS
from framework.runtime import log
from framework.runtime.seeding import reseed
from framework.runtime.signals import record_stop_signals
from framework.solver.build import make_precision
from framework.solver.cudnn import configure_kernels
from framework.solver.param_groups import learning_rates
from framework.structures import Batch
from framework.tasks.build import build_task


class Runner:
    """Trains `model` for the length that `cfg` gives. `Hook` shows the order of the events.

    Attributes:
        iter, epoch: the steps and the epochs done before this one.
        steps_done: the same as `iter` until the weights are updated, and then one more.
        model: the model itself, never a wrapper around it.
        steps: the step function, and those nested in it. Any state that they have is saved with the hooks'.
        step_parameters: trains and saves the parameters that those step functions hold.
        batch, losses: this process's (images, targets) and named losses in this step, on the device.
        step_started, data_seconds: when this step asked for its batch, by `time.perf_counter`, and how long it waited.
        results: the latest evaluation's results.
        metrics: the latest line of metrics.
        eval_weights: tensors by their names in the model, such as a moving average. They replace the model's own
            during evaluation and in the weight files, and are saved and restored with the run.
        is_mid_step: the weights are updated, but the step is not yet evaluated and logged. A run can resume there.
        was_finished: the run had nothing left to do when this start restored it.
        saved_in: the OUTPUT_DIR that the run had when it wrote the restored checkpoint, or None if it is new.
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
        has_static_shapes = bool(cfg.MODEL.COMPILE) and cfg.MODEL.NAME in MODELS and build_task(cfg).has_static_shapes
        strategy = make_strategy(cfg, model, self.device, has_static_shapes)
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
        self.metrics: dict[str, float] = {}
        self.eval_weights: dict[str, Tensor] = {}
        self.metric_queue = MetricQueue()
        self.hooks: list[Hook] = []
        self.is_mid_step = self.was_finished = self.should_save = False
        self.saved_in: str | None = None

        self.steps = train_step.parts if isinstance(train_step, NestedSteps) else [train_step]
        self._updater = Updater(strategy, self.steps, optimizer, self.precision, cfg)
        self.scaler, self.step_parameters = self._updater.scaler, self._updater.step_parameters
        self._stream_use = StreamUse()
        self._seed, self._log_interval = cfg.SEED, cfg.LOG_INTERVAL
        self._priorities: list[int] = []
        self._listeners: dict[str, list[Callable[[Runner], None]]] = {}
        self._stop_requested = self._stopping = self._save_requested = self._has_new_results = False
        self._deferred: list[Callable[[], None]] | None = []  # None once the run has started
        self._contexts = ExitStack()
        self._received: list[int] = []
        self._signal = 0
        self._vote = Vote()
        for step in self.steps:
            if isinstance(step, Hook):
                self.register_hook(step, step.priority)

    def register_hook(self, hook: Hook, priority: int | str = "NORMAL") -> None:
        """Adds a hook. Lower priorities run first, and equal ones in the order of registration."""
        if any(hook is each for each in self.hooks):
            return
        warn_of_unknown_events(hook)
        value = priority_value(priority)
        place = sum(other <= value for other in self._priorities)
        self.hooks.insert(place, hook)
        self._priorities.insert(place, value)
        self._listeners.clear()

    def run(self, iterator: Iterable[Any], iters_per_epoch: int) -> None:
        """Trains on the (images, targets) of `iterator`, and goes through it again if it ends."""
        with naming_a_full_disk(output_dir(self.cfg)), configure_kernels(self.cfg, self.device):
            self.train(iterator, iters_per_epoch)

    def train(self, iterator: Iterable[Any], iters_per_epoch: int) -> None:
        """Does what `run` does, in a process that `start_process` has set up."""
        self.iters_per_epoch, self.max_iters = iters_per_epoch, run_length(self.cfg, iters_per_epoch)
        batches = iterator if isinstance(iterator, Prefetcher) else InlinePrefetcher(iterator, self.device)
        with self._contexts, ExitStack() as cleanup:
            self._received = self._contexts.enter_context(record_stop_signals())
            for owner in (batches, *self.hooks):
                cleanup.callback(getattr(owner, "close", lambda: None))
            self._start(batches)
            if self.is_mid_step:
                self._end_step()
            while not self.finished:
                self._train_step(batches)
                self._end_step()
            self._stream_use.check_at_end()
            self._swap_eval_weights()
            self.call("after_run")
            self.call("before_exit")
            self._swap_eval_weights()

    def _start(self, batches: Prefetcher) -> None:
        self.model.train()
        self._deferred = self._deferred or []
        self.call("before_restore")
        self._call_deferred()
        self._agree()
        self.iter, self.epoch = self.steps_done, (self.steps_done - self.is_mid_step) // self.iters_per_epoch
        self.was_finished = self.finished and not self.is_mid_step
        self._call_and_agree("before_run")
        while self._deferred:
            self._call_deferred()
        self._deferred = None
        self.step_parameters.find()
        batches.seek(self.steps_done)
        if hasattr(self.scheduler, "seek"):
            self.scheduler.seek(self.steps_done, self.max_iters)

    def _train_step(self, batches: Prefetcher) -> None:
        self.epoch, place = divmod(self.iter, self.iters_per_epoch)
        reseed(self._seed, "step", self.iter, self.rank, device=self.device)
        if place == 0:
            self.call("before_train_epoch")
        self.batch = None  # frees the last batch before the next is converted
        self.batch = batch = self._next_batch(batches)
        self._stream_use.watch(batch)
        self.call("before_train_iter")
        if self.batch is not batch:
            self.batch = batch.holding(*self.batch)
        self.losses = self._updater.backward(self.batch)
        self.call("after_backward")
        self._updater.update()
        self.steps_done += 1
        share = self.batch.weight / self.world_size
        self.metric_queue.add_losses(self.steps_done, share, self.losses, self.scaler.skipped)
        self.call("after_train_iter")
        self._stream_use.check((*self.steps, *self.hooks), is_new_run=self.iter == 0)
        for name, rate in learning_rates(self.optimizer).items():
            self.add_scalar(name, rate)
        if self.scaler.is_enabled():
            self.add_scalar("loss_scale", self.scaler.scale_on_device())
        self._obey(self._vote.without_waiting(self._requests()))
        self.iter = self.steps_done
        if self.scheduler is not None:
            self.scheduler.step()
        if self.is_due(0):
            self._call_and_agree("after_train_epoch")

    def _end_step(self) -> None:
        self.is_mid_step = True
        self.call("before_iter_end")
        self.metric_queue.assign_step(self.steps_done)
        if self._has_new_results or self.is_due(self._log_interval) or self.is_due(0):
            self._log()
        self.is_mid_step = False
        self.call("after_iter_end")
        if self.should_save:
            self._save_requested = False
        if self._signal and not self.finished:
            self.stop_if_signalled()

    def _log(self) -> None:
        # A run that is shortened to the step of its last line evaluates there, and does not log that step twice.
        if self._listeners_of("after_log") and self.logged_until != self.steps_done:
            for step, scalars in self.metric_queue.make_lines(self.steps_done).items():
                scalars.pop("iter", None)
                self.metrics = {"iter": step, "epoch": (step - 1) // self.iters_per_epoch + 1, **scalars}
                self.call("after_log")
        self.metric_queue.clear(self.steps_done)
        self._has_new_results = False

    def _next_batch(self, batches: Prefetcher) -> Batch:
        self.step_started = time.perf_counter()
        # A second try begins a new pass over an iterable that holds one epoch.
        batch = next(batches, None) or next(batches, None)
        if batch is None:
            raise UserError(f"The iterator ended after {self.iter} of the run's {self.max_iters} steps.")
        self.data_seconds = time.perf_counter() - self.step_started
        return batch

    # What hooks may ask of the runner.

    @property
    def finished(self) -> bool:
        """Tells whether the step just done is the run's last."""
        return self._stopping or self.steps_done >= self.max_iters

    @property
    def logged_until(self) -> int:
        """Returns the step of the last line of metrics. A resumed run logs all later steps again."""
        return self.metric_queue.logged_until

    @property
    def is_stop_pending(self) -> bool:
        """Tells whether this process has asked for a stop that has yet to act."""
        return self._stop_requested and not self.finished

    def is_due(self, period: int) -> bool:
        """Tells whether the step just done ends a period of that many steps, or the run. A period of 0 is an epoch."""
        return self.steps_done % (period or self.iters_per_epoch) == 0 or self.finished

    def add_scalar(self, name: str, value: SupportsFloat) -> None:
        """Logs a number at this step. A tensor stays on its device until the next line is written."""
        self.metric_queue.new_scalars[name] = unshard(value.detach()) if isinstance(value, Tensor) else value

    def read_losses(self, after: int = -1) -> list[StepLosses]:
        """Returns the global batch's losses in each step since the last line that is later than the step `after`.

        It is collective, and waits for the device. In `after_log` it costs nothing, and gives that line's steps.
        """
        return self.metric_queue.read_losses(after)

    def request_stop(self) -> None:
        """Ends the run after this step, as if it were the last. If only some processes ask, it may be the next."""
        self._stop_requested = True

    def request_save(self) -> None:
        """Has a checkpoint written after this step or, if only some processes ask, after the next."""
        self._save_requested = True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Calls the events of an evaluation around a block that sets `results`, with `eval_weights` swapped in."""
        self.call("before_pause")
        reseed(self._seed, "evaluation", self.steps_done, self.rank, device=self.device)
        self._swap_eval_weights()
        self.call("before_eval")
        yield
        self._has_new_results = True
        self._call_and_agree("after_eval")
        self._swap_eval_weights()

    def stop_if_signalled(self) -> None:
        """Calls `after_signal` and raises KeyboardInterrupt, if any process has had a signal. It is collective."""
        self._signal = self._vote.now(self._requests()).signal
        if not self._signal:
            return
        self.call("after_signal")
        comm.barrier()  # a launcher ends rank 0, still writing, once another has exited
        raise Interrupted(
            f"A signal stopped the run after step {self.steps_done} of {self.max_iters}. "
            "The same command continues it.",
            self._signal,
        )

    def call(self, event: str) -> None:
        """Calls every hook's method for `event`."""
        for listener in self._listeners_of(event):
            listener(self)

    def defer(self, function: Callable[[], None]) -> None:
        """Has `function` called once every hook's `before_restore` has returned or, if that is past, `before_run`.

        If both are past, it is called at once.
        """
        if self._deferred is None:
            function()
        else:
            self._deferred.append(function)

    def open_log(self, folder: Path | None = None) -> None:
        """Sends the `visionrig` logger's lines to log.txt in `folder`, or else to the console, until the run ends."""
        self._contexts.enter_context(log.to_file(folder, self.rank) if folder else log.to_console(self.rank))

    def synchronize(self) -> None:
        """Waits for the work that is queued on the device."""
        synchronize(self.device)

    def _listeners_of(self, event: str) -> list[Callable[["Runner"], None]]:
        if event not in self._listeners:
            self._listeners[event] = find_listeners(self.hooks, event)
        return self._listeners[event]

    @torch.no_grad()
    def _swap_eval_weights(self) -> None:
        """Exchanges the values in place, since the optimizer and any wrapper hold the model's tensors themselves."""
        if not self.eval_weights:
            return
        model = self.model
        own = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        if unknown := self.eval_weights.keys() - own.keys():
            raise UserError(
                f"runner.eval_weights has {min(unknown)!r}, which the model lacks. {suggest(min(unknown), own)}"
            )
        # A tied weight has several names, and must be swapped only once.
        for weight, other in {own[name]: other for name, other in self.eval_weights.items()}.items():
            weight, other = local_shard(weight), local_shard(other)
            kept = weight.clone()
            weight.copy_(other)
            other.copy_(kept)

    def _call_and_agree(self, event: str) -> None:
        self.call(event)
        self._agree()

    def _agree(self) -> None:
        """Waits for all processes to agree on what any of them was asked for."""
        self._obey(self._vote.now(self._requests()))

    def _call_deferred(self) -> None:
        due, self._deferred = self._deferred or [], []
        for function in due:
            function()

    def _requests(self) -> Requests:
        return Requests(self._stop_requested, self._save_requested, self._received[0] if self._received else 0)

    def _obey(self, agreed: Requests) -> None:
        self._stopping, self.should_save, self._signal = bool(agreed.stop), bool(agreed.save), agreed.signal
