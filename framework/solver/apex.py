"""NVIDIA apex's fused optimizers. They are always registered, so that asking for one says how to get it."""

import importlib
import math
from typing import Any

from torch.optim import Optimizer

from framework.distributed.dtensor import is_dtensor
from framework.errors import UserError
from framework.registry import OPTIMIZERS
from framework.solver.optimizers import Groups

_INSTALL = """\
  pip uninstall apex    # the package of that name on PyPI is an unrelated web toolkit
  git clone https://github.com/NVIDIA/apex && cd apex
  APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install -v --no-build-isolation ."""


@OPTIMIZERS.register("FusedAdam")
def fused_adam(
    params: Groups,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
) -> Optimizer:
    """apex's AdamW, or its Adam without `adam_w_mode`."""
    return _from_apex("FusedAdam", "adamw" if adam_w_mode else "adam", locals())


@OPTIMIZERS.register("FusedSGD")
def fused_sgd(
    params: Groups,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> Optimizer:
    """apex's SGD."""
    return _from_apex("FusedSGD", "sgd", locals())


@OPTIMIZERS.register("FusedLAMB")
def fused_lamb(
    params: Groups,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
) -> Optimizer:
    """apex's LAMB. As with `lamb`, a `max_grad_norm` of 0 means no clipping."""
    max_grad_norm = max_grad_norm or math.inf  # apex would clip to 0
    return _from_apex("FusedLAMB", "lamb", locals())


@OPTIMIZERS.register("FusedNovoGrad")
def fused_novograd(
    params: Groups,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    reg_inside_moment: bool = False,
    grad_averaging: bool = True,
) -> Optimizer:
    """apex's NovoGrad, which needs the same parameters to have gradients at every step."""
    optimizer = _from_apex("FusedNovoGrad", "novograd", locals())
    optimizer.register_step_pre_hook(_require_same_gradients)
    return optimizer


def _require_same_gradients(optimizer: Optimizer, *_: object) -> None:
    """Refuses a step in which other parameters have gradients than in the first.

    apex keeps one norm for each gradient, by its position in the group. The list is saved with the group.
    """
    for group in optimizer.param_groups:
        present = [weight.grad is not None for weight in group["params"]]
        if group.setdefault("has_gradient", present) != present:
            raise UserError(
                "FusedNovoGrad needs the same parameters to have gradients at every step, but some have been frozen, "
                "unfrozen or left unused. SOLVER.OPTIMIZER.NAME novograd allows that, and takes the same steps."
            )


def _from_apex(name: str, native: str, arguments: dict[str, Any]) -> Optimizer:
    instead = f"SOLVER.OPTIMIZER.NAME {native} takes the same steps without apex."
    try:
        kind = getattr(importlib.import_module("apex.optimizers"), name)
        importlib.import_module("amp_C")  # the kernels, which a build without CUDA lacks
    except Exception as error:  # PyPI's apex fails in many ways as it is imported
        raise UserError(
            f"{name} needs NVIDIA's apex, built for CUDA ({type(error).__name__}: {error}). To install it:\n"
            f"{_INSTALL}\n{instead}"
        ) from None
    weights = [weight for group in arguments["params"] for weight in group["params"]]
    if not all(map(_is_supported, weights)):
        raise UserError(f"{name} runs only on NVIDIA GPUs, and not under DISTRIBUTED.STRATEGY fsdp. {instead}")
    optimizer = kind(**arguments)
    optimizer.set_grad_none = True  # FusedSGD would zero them, and its momentum would go on moving a frozen weight
    return optimizer


def _is_supported(weight: Any) -> bool:
    return weight.is_cuda and not is_dtensor(weight)
