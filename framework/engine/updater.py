"""What happens around the step function: autocast, gradient accumulation, backward, clipping and the update."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.strategy import Strategy
from framework.engine.batchnorm_guard import LoneImageGuard
from framework.engine.grad_accumulation import micro_batches
from framework.errors import UserError, is_out_of_memory
from framework.runtime.seeding import save_random_state
from framework.solver.build import make_clipping
from framework.solver.loss_scaler import keep_batchnorm_finite
from framework.solver.precision import Precision
from framework.structures import Batch
from framework.tasks.build import build_task
from framework.tasks.collate import select_rows

StepFunction = Callable[[nn.Module, Any], Mapping[str, Tensor]]


class Updater:
    """Runs one step's forward and backward passes, and updates the weights."""

    def __init__(
        self, strategy: Strategy, step: StepFunction, optimizer: Optimizer, precision: Precision, cfg: Config
    ) -> None:
        self.scaler = precision.make_scaler()
        self._strategy, self._step, self._optimizer, self._precision = strategy, step, optimizer, precision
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
        self._optimizer.zero_grad()
        if self._has_closure:
            self._closure = functools.partial(self._repeat, batch, self._save_state())
        if not self.scaler.is_enabled():
            return self._accumulate(batch)
        with keep_batchnorm_finite(self._strategy.bare):
            losses = self._accumulate(batch)
        self.scaler.unscale_(self._optimizer)
        return losses

    def update(self) -> None:
        """Clips the gradients and steps the optimizer, unless they overflowed fp16."""
        self._clip()
        if self._closure:
            self._optimizer.step(self._closure)  # type: ignore[arg-type]
            self._closure = None
        else:
            self.scaler.step(self._optimizer)
            self.scaler.update()

    def _clip(self) -> None:
        if self._clipping:
            self._clipping.apply(self._strategy.bare)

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
        self._optimizer.zero_grad()
        with torch.enable_grad():
            losses = self._accumulate(batch)
        self._clip()
        restore()
        total = torch.stack([loss.float().reshape(()) for loss in losses.values()]).sum()
        return comm.all_reduce(total * batch.weight, "mean")

    def _accumulate(self, batch: Batch) -> dict[str, Tensor]:
        parts = micro_batches(batch, self._micro_batch, self._split) if self._micro_batch else [(batch, 1.0)]
        means: dict[str, Tensor] = {}
        for number, (part, share) in enumerate(parts):
            for name, loss in self._forward_backward(part, number, len(parts)).items():
                means[name] = loss if len(parts) == 1 else means.get(name, 0) + share * loss.float()
        return means

    def _forward_backward(self, part: Batch, number: int, count: int) -> dict[str, Tensor]:
        comm.set_dummy_batch(part.size == 0)
        guard = self._lone_image.around(self._strategy.bare) if part.size <= 1 else nullcontext()
        try:
            with self._strategy.micro_batch(number, count), guard:
                with self._precision.autocast():
                    losses = self._strategy.forward(lambda model: check_losses(self._step(model, part)))
                first, *others = losses.values()
                total = sum(others, first)
                self._strategy.backward(self.scaler.scale(total if part.weight == 1 else total * part.weight))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UserError(_memory_advice(part.size, error)) from error
            raise
        finally:
            comm.set_dummy_batch(False)
        return {name: self._strategy.detach_loss(loss) for name, loss in losses.items()}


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
