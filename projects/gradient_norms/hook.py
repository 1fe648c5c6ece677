"""A Visionrig hook that records the norms of the gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from framework import HOOKS, Hook, Runner


@HOOKS.register("gradient_norms")
class GradientNorms(Hook):
    """Logs the gradients' norm for each part of the model, `depth` names deep, their total, and its peak so far."""

    def __init__(self, depth: int = 1) -> None:
        self.depth = depth
        self.peak = torch.zeros(())

    def after_backward(self, runner: Runner) -> None:
        """The gradients are averaged over the processes, and not yet clipped. Nothing here waits for a GPU."""
        parts: dict[str, list[Tensor]] = {}
        for name, weight in runner.model.named_parameters():
            if weight.grad is not None:
                parts.setdefault(".".join(name.split(".")[: self.depth]), []).append(weight.grad)
        norms = {name: whole(get_total_norm(gradients)) for name, gradients in parts.items()}
        total = torch.stack(list(norms.values())).norm()
        # Under fp16, a step that overflows is skipped, and is no peak.
        self.peak = torch.maximum(self.peak, total.nan_to_num(0, 0))
        for name, norm in (norms | {"(total)": total, "(peak)": self.peak}).items():
            runner.add_scalar(f"grad_norm/{name}", norm)

    def state_dict(self) -> dict[str, Tensor]:
        return {"peak": self.peak}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.peak = state["peak"]


def whole(norm: Any) -> Tensor:
    """Under fsdp, each process has the norm of its own slices."""
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm
