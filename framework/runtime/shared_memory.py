"""Tensors that a worker process can hand over without a copy."""

import math

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from framework.errors import too_little_shared_memory


def new_tensor(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Returns an uninitialised tensor. In a data worker it is in shared memory."""
    if get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    try:
        return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_shared(size)).view(shape)
    except RuntimeError as error:
        # Left to the queue, this would fail on a thread that tells nobody, and the run would hang.
        raise too_little_shared_memory(f"for {size / 2**20:.0f} MiB more of a batch", error) from None
