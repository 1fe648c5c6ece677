"""PyTorch's Muon, with AdamW for the parameters that it cannot take."""

from typing import Literal

import torch

from framework.registry import OPTIMIZERS
from framework.solver.combined import CombinedOptimizer
from framework.solver.optimizers import adamw
from framework.solver.param_groups import Groups


@OPTIMIZERS.register("muon")
def muon(
    params: Groups,
    lr: float,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """Muon for matrices, and AdamW, with `betas` and `eps`, for biases, norms and convolutions.

    With `match_rms_adamw`, both take steps of the same size, so that one learning rate suits them.
    """
    parts: list[torch.optim.Optimizer] = []
    if matrices := _select(params, are_matrices=True):
        options = {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        parts.append(torch.optim.Muon(matrices, lr, weight_decay, momentum, nesterov, **options))  # type: ignore[arg-type]
    if others := _select(params, are_matrices=False):
        parts.append(adamw(others, lr, betas, eps, weight_decay))
    return CombinedOptimizer(parts)


def _select(groups: Groups, are_matrices: bool) -> Groups:
    selected = []
    for group in groups:
        if rows := [row for row, weight in enumerate(group["params"]) if (weight.ndim == 2) == are_matrices]:
            lists = group.keys() & {"params", "param_names"}
            selected.append(group | {key: [group[key][row] for row in rows] for key in lists})
    return selected
