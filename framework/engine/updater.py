"""What happens around the step function: autocast, gradient accumulation, backward, clipping and the update."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.strategy import Strategy
from framework.engine.batchnorm_guard import LoneImageGuard
from framework.engine.grad_accumulation import micro_batches
from framework.engine.held_tensors import weights_of
from framework.engine.step_parameters import StepParameters
from framework.errors import UserError, is_out_of_memory
from framework.runtime.seeding import save_random_state
from framework.solver.build import group_rules, make_clipping, make_step_optimizer
from framework.solver.loss_scaler import keep_batchnorm_finite
from framework.solver.param_groups import require_step_patterns
from framework.solver.precision import Precision
from framework.structures import Batch, map_tensors
from framework.tasks.build import build_task
from framework.tasks.collate import select_rows

StepFunction = Callable[[nn.Module, Any], Mapping[str, Tensor]]


class Updater:
    """Runs one step's forward and backward passes, and updates the weights.

    It calls the first of `steps`, in which any others are nested.
    """

    def __init__(
        self, strategy: Strategy, steps: Sequence[StepFunction], optimizer: Optimizer, precision: Precision, cfg: Config
    ) -> None:
        self.scaler = precision.make_scaler()
        make_optimizer = functools.partial(make_step_optimizer, cfg)
        self.step_parameters = StepParameters(steps, strategy.bare, optimizer, make_optimizer)
        self._strategy, self._step, self._optimizer, self._precision = strategy, steps[0], optimizer, precision
        self._stepping = [optimizer]  # the optimizers of this step
        self._rules, self._is_first_pass = group_rules(cfg.SOLVER.PARAM_GROUPS), True
        self._clipping, self._micro_batch = make_clipping(cfg), cfg.SOLVER.MICRO_BATCH
        self._split = build_task(cfg).split if self._micro_batch else select_rows
        self._lone_image = LoneImageGuard()
        self._has_closure = getattr(optimizer, "needs_closure", False)
        self._closure: Callable[[], Tensor] | None = None
        if self._has_closure and self.scaler.is_enabled():
            raise UserError(
                "An optimizer with a closure cannot train in fp16: its further passes would not be scaled. "
                "Set SOLVER.PRECISION to bf16 or fp32."
            )

    def backward(self, batch: Batch) -> dict[str, Tensor]:
        """Leaves unscaled gradients on the parameters, and returns this process's losses, detached."""
        if self.step_parameters.is_waiting:
            self._rehearse(batch)
        if self._has_closure:
            self._closure = functools.partial(self._repeat, batch, self._save_state())
        with keep_batchnorm_finite(self._strategy.bare) if self.scaler.is_enabled() else nullcontext():
            losses = self._accumulate(batch)
        own = self.step_parameters.optimizers()
        is_idle = own and all(weight.grad is None for weight in weights_of(self._optimizer))
        self._stepping = own if is_idle else [self._optimizer, *own]
        self.scaler.unscale_(*self._stepping)
        return losses

    def update(self) -> None:
        """Clips the gradients and steps the optimizers, unless they overflowed fp16."""
        self._clip()
        self.step_parameters.follow_learning_rate()
        if self._closure:
            _step_with_closure(self._stepping, self._closure)
            self._closure = None
        else:
            for optimizer in self._stepping:
                self.scaler.step(optimizer)
            self.scaler.update()

    def _clip(self) -> None:
        if self._clipping:
            self._clipping.apply([*self._strategy.bare.parameters(), *self.step_parameters.trained.values()])

    def _rehearse(self, batch: Batch) -> None:
        """Calls the step function to no effect, so that the layers that it makes when first called can be restored."""
        restore, (part, _) = self._save_state(), self._micro_batches(batch)[0]
        copy = part.map_streams(lambda each: each.holding(*map_tensors(torch.clone, tuple(each))))
        with torch.no_grad(), self._guard(part), self._precision.autocast():
            self._step(self._strategy.bare, copy)
        restore()
        self.step_parameters.find()
        self.step_parameters.stop_waiting()

    def _save_state(self) -> Callable[[], None]:
        """Returns a function that puts the random generators and the model's buffers back as they are now."""
        restore_random_state = save_random_state(self._precision.device)
        buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self._strategy.bare.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

        @torch.no_grad()
        def restore() -> None:
            restore_random_state()
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer.copy_(values))  # a layer may have replaced its tensor

        return restore

    def _repeat(self, batch: Batch, rewind: Callable[[], None]) -> Tensor:
        """Does the step's forward and backward passes again, and returns the global batch's mean loss."""
        restore = self._save_state()
        rewind()
        with torch.enable_grad():
            losses = self._accumulate(batch)
        self._clip()
        restore()
        total = torch.stack([loss.float().reshape(()) for loss in losses.values()]).sum()
        return comm.all_reduce(total * batch.weight, "mean")

    def _accumulate(self, batch: Batch) -> dict[str, Tensor]:
        self._optimizer.zero_grad()
        self.step_parameters.zero_grad()
        parts = self._micro_batches(batch)
        means: dict[str, Tensor] = {}
        for number, (part, share) in enumerate(parts):
            for name, loss in self._forward_backward(part, number, len(parts)).items():
                means[name] = loss if len(parts) == 1 else means.get(name, 0) + share * loss.float()
        self.step_parameters.collect_gradients()
        return means

    def _micro_batches(self, batch: Batch) -> list[tuple[Batch, float]]:
        return micro_batches(batch, self._micro_batch, self._split) if self._micro_batch else [(batch, 1.0)]

    def _guard(self, part: Batch) -> AbstractContextManager[None]:
        if part.size > 1:
            return nullcontext()
        return self._lone_image.around(nn.ModuleList([self._strategy.bare, *self.step_parameters.held.modules]))

    def _check_first_pass(self, loss: Tensor) -> None:
        self._is_first_pass = False
        self.step_parameters.warn_of_unreached(loss)
        names = [name for name, _ in self._strategy.bare.named_parameters(remove_duplicate=False)]
        require_step_patterns(self._rules, [*names, *self.step_parameters.held.parameters])

    def _forward_backward(self, part: Batch, number: int, count: int) -> dict[str, Tensor]:
        comm.set_dummy_batch(part.size == 0)
        try:
            with self._strategy.micro_batch(number, count), self._guard(part):
                with self._precision.autocast():
                    losses = self._strategy.forward(lambda model: check_losses(self._step(model, part)))
                first, *others = losses.values()
                total = sum(others, first)
                if self._is_first_pass:
                    self._check_first_pass(total)
                self._strategy.backward(self.scaler.scale(total if part.weight == 1 else total * part.weight))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UserError(_memory_advice(part.size, error)) from error
            raise
        finally:
            comm.set_dummy_batch(False)
        return {name: self._strategy.detach_loss(loss) for name, loss in losses.items()}


def _step_with_closure(optimizers: Sequence[Optimizer], closure: Callable[[], Tensor]) -> None:
    """Steps each optimizer inside the first call of the closure of the one before, so that they share its passes."""
    waiting, losses = list(optimizers), []

    def step_next() -> Tensor:
        if waiting:
            waiting.pop(0).step(step_next)  # type: ignore[arg-type]
        else:
            losses.append(closure())
        return losses[-1] if losses else torch.zeros(())

    while waiting:  # an optimizer need not call its closure
        step_next()


def _memory_advice(images: int, error: Exception) -> str:
    remedy = (
        f"Set SOLVER.MICRO_BATCH {images // 2}, which keeps the batch and accumulates its gradients."
        if images > 1
        else "SOLVER.MICRO_BATCH cannot go lower. Try MODEL.ACTIVATION_CHECKPOINTING true, or smaller images."
    )
    return f"Out of memory, in a pass of {max(images, 1)} of the batch's images. {remedy} PyTorch says: {error}"


def check_losses(losses: Any) -> dict[str, Tensor]:
    """Returns what a model or a step function gave as a dict, and refuses anything but named scalar tensors."""
    if not isinstance(losses, Mapping) or not losses:
        raise UserError(
            f'In training, a model or step returns named losses, such as {{"loss_cls": loss}}, '
            f"not {'an empty dict' if isinstance(losses, Mapping) else 'a ' + type(losses).__name__}."
        )
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"The loss {name!r} is not a tensor of one value. Reduce it, with .mean() say.")
    if "total_loss" in losses and len(losses) > 1:
        raise UserError("The losses are summed for you, so `total_loss` would count the others twice. Leave it out.")
    return dict(losses)
