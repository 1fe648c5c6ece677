"""Defines this package's custom operators, and decides where their Triton kernels are used."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from framework import is_out_of_resources, logger

# From the package's name, so that a copy of the folder defines its operators beside these.
_NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])


def define_operator(name: str, function: Callable[..., Any], fake: Callable[..., Any], *, waits: bool) -> Any:
    """Returns `function` as an operator that torch.compile does not look into. `fake` gives its result's shape.

    If it `waits` for the device, it cannot be in a CUDA graph, and torch.compile splits the capture around it.
    """
    tags = (torch.Tag.cudagraph_unsafe,) if waits else ()
    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", function, mutates_args=(), tags=tags)
    operator.register_fake(fake)
    return operator


def uses_kernel(name: str, device: torch.device) -> bool:
    """Tells whether `nms`, `roi_align` or `mask_targets` runs as a Triton kernel. The first call checks that kernel."""
    return device.type == "cuda" and not torch.jit.is_tracing() and _decide(name, device, torch.compiler.is_compiling())


@torch.compiler.assume_constant_result  # so that it runs while torch.compile traces, which is before any capture
def _decide(name: str, device: torch.device, is_compiling: bool) -> bool:
    is_used = not torch.are_deterministic_algorithms_enabled() and _passes_check(name, device)
    if is_compiling and not is_used:
        _log_split(name)
    return is_used


@functools.cache
def _passes_check(name: str, device: torch.device) -> bool:
    try:
        from .kernels.checks import CHECKS

        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            CHECKS[name](device)
    except Exception as error:  # no Triton, no C compiler, a GPU that Triton does not know, or a wrong result
        if is_out_of_resources(error):
            raise
        logger.warning(
            f"The Triton kernel for {name} failed its check on {device}, so slower code that waits for the GPU is "
            f"used in its place. {type(error).__name__}: {' '.join(str(error).split())[:300]}",
            extra={"from_any_rank": True},
        )
        return False
    return True


@functools.cache
def _log_split(name: str) -> None:
    logger.info(f"Without its Triton kernel, {name} cannot be captured, so any CUDA graph is split around it.")
