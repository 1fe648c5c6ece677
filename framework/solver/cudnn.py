"""Sets PyTorch's backend flags: cuDNN, its autotuning, TF32 and deterministic algorithms."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn

from framework.config.node import Config
from framework.tasks.build import has_steady_shapes


@contextmanager
def configure_kernels(cfg: Config, device: torch.device) -> Iterator[None]:
    """Applies DETERMINISTIC, CUDNN_ENABLED and, on CUDA, CUDNN_BENCHMARK and TF32 for the block."""
    with ExitStack() as undo:
        if not cfg.CUDNN_ENABLED:
            undo.enter_context(_set(cudnn, "enabled", False))
        if device.type == "cuda":
            autotunes = has_steady_shapes(cfg) if cfg.CUDNN_BENCHMARK is None else cfg.CUDNN_BENCHMARK
            undo.enter_context(_set(cudnn, "benchmark", autotunes and not cfg.DETERMINISTIC))
            if not cfg.TF32:
                undo.enter_context(_tf32(False, cudnn, cudnn.conv, cudnn.rnn))  # type: ignore[attr-defined]
            # cuDNN uses TF32 by default. A precision that a plugin has chosen stays, unless TF32 is forbidden.
            if not cfg.TF32 or cuda.matmul.fp32_precision == "none":
                undo.enter_context(_tf32(cfg.TF32, cuda.matmul, cuda.matmul))
        if cfg.DETERMINISTIC:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first use
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
        yield


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Turns cuDNN's benchmark mode off, for inputs whose shapes seldom repeat: it times its kernels for each."""
    with _set(cudnn, "benchmark", False):
        yield


@contextmanager
def _tf32(allowed: bool, backend: Any, *operators: Any) -> Iterator[None]:
    """Sets the backend's `allow_tf32` and its operators' newer `fp32_precision` alike.

    Reading `allow_tf32` raises whenever the two disagree, so only the newer one is read.
    """

    def apply(precisions: list[str]) -> None:
        backend.allow_tf32 = precisions[0] == "tf32"
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision

    before = [operator.fp32_precision for operator in operators]
    apply(["tf32" if allowed else "ieee"] * len(operators))
    try:
        yield
    finally:
        apply(before)


@contextmanager
def _set(backend: object, name: str, value: bool) -> Iterator[None]:
    before = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, before)
