"""Mixed precision (AMP): the dtype that the forward pass is autocast to."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from framework.errors import UserError
from framework.solver.loss_scaler import LossScaler

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """Holds a run's precision: `name` is fp32, bf16 or fp16, and `loss_scale` is None for dynamic scaling."""

    name: str
    device: torch.device
    loss_scale: float | None = None

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.name == "fp32" else torch.autocast(self.device.type, _HALF_TYPES[self.name])

    def make_scaler(self) -> LossScaler:
        """Returns a loss scaler, which does nothing unless the precision is fp16."""
        return LossScaler(self.device, self.name == "fp16", self.loss_scale)


def choose_precision(name: str, device: torch.device, loss_scale: float | None = None) -> Precision:
    """Returns the named precision, where `auto` is the fastest that the device supports in hardware."""
    if name == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise UserError("SOLVER.PRECISION is bf16, which this GPU cannot run. Give fp16 or auto.")
    return Precision(_fastest(device) if name == "auto" else name, device, loss_scale)


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    # Emulated, as on a CPU with AVX2 alone, bf16 is over twenty times slower than fp32.
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16" if features.get("amx_bf16") or features.get("avx512_bf16") else "fp32"
