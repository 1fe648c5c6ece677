"""Faster CPU versions of some of PyTorch's and torchvision's operators, which MODEL.CPU_KERNELS switches."""

from collections.abc import Sequence

import torch
from torch import nn


def use_winograd(model: nn.Module) -> None:
    from framework.modeling.cpu_kernels import winograd

    winograd.use_winograd(model)


def use_roi_align(model: nn.Module) -> None:
    """Makes the R-CNNs' heads pool by one `embedding_bag` call while they train on a CPU."""
    for module in model.modules():
        if "uses_cpu_roi_align" in vars(module):
            vars(module)["uses_cpu_roi_align"] = True


KERNELS = {"winograd": use_winograd, "roi_align": use_roi_align}


def default_cpu_kernels() -> list[str]:
    """Returns the kernels that a new run uses on this CPU. Winograd's method has been reliably faster on AVX2 alone."""
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return [name for name in KERNELS if is_avx2 or name != "winograd"]


def use_cpu_kernels(model: nn.Module, choice: bool | Sequence[str] | None) -> None:
    """Switches on the named kernels in the layers of `model` that they suit: all for True, the defaults for None."""
    if choice is None:
        choice = default_cpu_kernels()
    for name in KERNELS if choice is True else choice or ():
        KERNELS[name](model)
