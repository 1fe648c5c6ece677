"""Running CUDA's operators with the CPU's kernels."""

import os

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_cuda import QUICK_POOLING_VARIABLE

_HALF_TYPES = (torch.bfloat16, torch.float16)
_SLOW_IN_HALF = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}


def run_on_cpu(operator, name, args, kwargs):
    with torch.autocast("cpu", enabled=False):
        if name == "cudnn_batch_norm":
            return (*torch.ops.aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8))
        if name == "cudnn_batch_norm_backward":
            values, gradient, weight, *statistics, eps, _ = args
            backward = torch.ops.aten.native_batch_norm_backward
            return backward(gradient, values, weight, *statistics, True, eps, [True] * 3)
        if name in _SLOW_IN_HALF and args[1].dtype in _HALF_TYPES:
            result = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda each: each.to(args[1].dtype), result)
        if name in ("native_group_norm", "native_group_norm_backward"):  # CUDA's callers do not keep channels-last
            args = tree_map_only(torch.Tensor, torch.Tensor.contiguous, args)
        if name.startswith("roi_align") and args[-1] == "kernel" and os.environ.get(QUICK_POOLING_VARIABLE):
            args = (*args[:-1], "torchvision")
        return operator(*args, **kwargs)
