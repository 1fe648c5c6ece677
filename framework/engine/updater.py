"""What happens around the step function: autocast, backward, clipping and the optimizer's step."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.distributed.wrapping import SharedModel
from framework.engine.lone_image import LoneImageGuard
from framework.errors import UserError
from framework.solver.clipping import Clipping
from framework.solver.precision import Precision
from framework.structures import Batch

StepFunction = Callable[[nn.Module, Any], Mapping[str, Tensor]]


class Updater:
    def __init__(
        self,
        model: SharedModel,
        step: StepFunction,
        optimizer: Optimizer,
        precision: Precision,
        clipping: Clipping | None,
    ) -> None:
        self.scaler = precision.make_scaler()
        self._model, self._step, self._optimizer = model, step, optimizer
        self._precision, self._clipping = precision, clipping
        self._lone_image = LoneImageGuard()

    def backward(self, batch: Batch) -> dict[str, Tensor]:
        """Leaves unscaled gradients on the parameters, and returns this process's losses, detached."""
        self._optimizer.zero_grad()
        with self._model.for_step() as model:
            with self._precision.autocast(), self._lone_image.around(model) if batch.size <= 1 else nullcontext():
                losses = _checked(self._step(model, batch))
            first, *others = losses.values()
            total = sum(others, first)
            self.scaler.scale(total if batch.weight == 1 else total * batch.weight).backward()
        self.scaler.unscale_(self._optimizer)
        return {name: loss.detach() for name, loss in losses.items()}

    def update(self) -> None:
        if self._clipping:
            self._clipping.apply(self._model.bare)
        self.scaler.step(self._optimizer)
        self.scaler.update()


def _checked(losses: Any) -> dict[str, Tensor]:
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
