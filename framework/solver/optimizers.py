"""SGD, Adam and AdamW. Each uses PyTorch's fused kernel where it can, unless `fused` is false."""

import torch

from framework.distributed.dtensor import is_dtensor
from framework.registry import OPTIMIZERS
from framework.solver.param_groups import Groups


@OPTIMIZERS.register("sgd")
def sgd(
    params: Groups,
    lr: float,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    fused: bool | None = None,
) -> torch.optim.Optimizer:
    """Stochastic gradient descent, with optional momentum."""
    is_sharded = any(is_dtensor(weight) for group in params for weight in group["params"])
    fused = None if is_sharded else _fuse(params, fused)  # PyTorch has no fused SGD for sharded tensors
    optimizer = torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=fused)
    if fused and momentum:
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


@OPTIMIZERS.register("adam")
def adam(
    params: Groups,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    fused: bool | None = None,
) -> torch.optim.Optimizer:
    """Adam, with weight decay added to the gradient."""
    return torch.optim.Adam(params, lr, betas, eps, weight_decay, fused=_fuse(params, fused))


@OPTIMIZERS.register("adamw")
def adamw(
    params: Groups,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    fused: bool | None = None,
) -> torch.optim.Optimizer:
    """Adam with decoupled weight decay."""
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, fused=_fuse(params, fused))


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Creates missing momentum buffers as zeros, so that fused SGD takes the same steps as unfused SGD.

    The fused kernel fills all buffers at its first step. So it fails on a weight whose first gradient comes
    later, and goes on from unfilled buffers if a loss scaler skips that step.
    """
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and "momentum_buffer" not in optimizer.state[weight]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _fuse(groups: Groups, choice: bool | None) -> bool | None:
    """Returns the `fused` argument: True or None. False would also forbid PyTorch's multi-tensor kernels."""
    weights = [weight for group in groups for weight in group["params"]]
    can_fuse = all(weight.is_floating_point() and weight.device.type in ("cpu", "cuda") for weight in weights)
    return True if can_fuse and choice is not False else None
