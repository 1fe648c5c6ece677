"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.errors import UserError


def apply_activation_checkpointing(blocks: Sequence[nn.Module]) -> None:
    """No wrapper goes around a block, so its weights keep their names."""
    if not blocks:
        raise UserError(
            "MODEL.ACTIVATION_CHECKPOINTING finds no repeated blocks in the model. Name their classes in MODEL.BLOCKS."
        )
    for block in blocks:
        has_buffers = any(True for _ in block.buffers())
        block.__dict__["forward"] = functools.partial(_with_buffers if has_buffers else _plain, block, block.forward)


def _plain(block: nn.Module, forward: Any, *inputs: Any, **options: Any) -> Any:
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


@torch.compiler.disable  # the compiler takes no context for the second run
def _with_buffers(block: nn.Module, forward: Any, *inputs: Any, **options: Any) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _with_spare_buffers(block)

    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=contexts, **options)


@contextmanager
def _with_spare_buffers(block: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count each batch twice in its running statistics."""
    kept = [(module, *each) for module in block.modules() for each in module.named_buffers(recurse=False)]
    for module, name, buffer in kept:
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for module, name, buffer in kept:
            module._buffers[name] = buffer
