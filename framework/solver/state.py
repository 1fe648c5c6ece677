"""Loading an optimizer's saved state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loads the state, but keeps this start's names of groups, its kernels and its memory format."""
    groups = [
        saved | {key: own[key] for key in ("fused", "foreach", "param_names", "lr_name") if key in own}
        for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict(state | {"param_groups": groups})
    for weight, moments in optimizer.state.items():
        for name, value in moments.items() if isinstance(weight, Tensor) else ():
            # Fused kernels pair the values by their places in memory.
            if isinstance(value, Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                moments[name] = torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)
