"""Loss scaling for fp16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class LossScaler(torch.amp.GradScaler):
    """Extends PyTorch's GradScaler with a fixed scale, and a record of whether it skipped the step.

    Attributes:
        skipped: 1 if this step's gradients overflowed on any process, and else 0, on the device. None without fp16.
    """

    def __init__(self, device: torch.device, enabled: bool, fixed: float | None) -> None:
        super().__init__(device.type, init_scale=fixed or 2.0**16, enabled=enabled)
        self._fixed = fixed
        self.skipped: Tensor | None = None

    def unscale_(self, *optimizers: Optimizer) -> None:
        """Unscales the optimizers' gradients. If those of one have overflowed, all skip the step."""
        if not self.is_enabled():
            return
        for optimizer in optimizers:
            super().unscale_(optimizer)
        flags = [flag for optimizer in optimizers for flag in self._found_inf_per_device(optimizer).values()]
        self.skipped = torch.stack(flags).max()
        for flag in flags if len(optimizers) > 1 else ():
            flag.copy_(self.skipped)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        super().update(self._fixed if new_scale is None else new_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | ({"scale": self._fixed} if self._fixed else {}))

    def scale_on_device(self) -> Tensor:
        return self._get_scale_async().clone()  # type: ignore[union-attr]


@contextmanager
def keep_batchnorm_finite(model: nn.Module) -> Iterator[None]:
    """Restores any BatchNorm running statistic that the block makes non-finite.

    Skipping a step protects the weights from a forward pass that overflowed, but not these buffers.
    """
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    if not statistics:
        yield
        return
    before = torch.cat([each.flatten() for each in statistics])
    yield
    after = torch.cat([each.flatten() for each in statistics])
    kept = torch.where(after.isfinite(), after, before).split([each.numel() for each in statistics])
    torch._foreach_copy_(statistics, [values.view_as(each) for values, each in zip(kept, statistics, strict=True)])
