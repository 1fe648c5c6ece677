"""Faster CPU versions of some of PyTorch's and torchvision's operators, which MODEL.CPU_KERNELS switches."""

from collections.abc import Sequence

from torch import nn

from framework.modeling.cpu_kernels.roi_align import use_roi_align
from framework.modeling.cpu_kernels.winograd import use_winograd

KERNELS = {"winograd": use_winograd, "roi_align": use_roi_align}


def use_cpu_kernels(model: nn.Module, choice: bool | Sequence[str]) -> None:
    """Switches on the named kernels, or all for True, in the layers of `model` that they suit."""
    for name in KERNELS if choice is True else choice or ():
        KERNELS[name](model)
