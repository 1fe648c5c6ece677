"""Which kernels PyTorch may choose."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.backends import cudnn

from framework.config.node import Config


@contextmanager
def chosen_kernels(cfg: Config) -> Iterator[None]:
    """Applies DETERMINISTIC and CUDNN_ENABLED. At their defaults they leave the caller's own choices alone."""
    with ExitStack() as undo:

        def set_cudnn(name: str, value: bool) -> None:
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)

        if not cfg.CUDNN_ENABLED:
            set_cudnn("enabled", False)
        if cfg.DETERMINISTIC:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first use
            set_cudnn("benchmark", False)
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
        yield
