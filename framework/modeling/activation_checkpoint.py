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
    """Checkpoints each block by replacing its `forward`. There is no wrapper, so the weights keep their names."""
    if not blocks:
        raise UserError(
            "MODEL.ACTIVATION_CHECKPOINTING finds no repeated blocks in the model. Name their classes in MODEL.BLOCKS."
        )
    for block in blocks:
        has_buffers = any(True for _ in block.buffers())
        block.__dict__["forward"] = functools.partial(
            _checkpoint_with_buffers if has_buffers else _checkpoint, block, block.forward
        )


def _checkpoint(block: nn.Module, forward: Any, *inputs: Any, **options: Any) -> Any:
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


@torch.compiler.disable  # torch.compile does not support this context_fn
def _checkpoint_with_buffers(block: nn.Module, forward: Any, *inputs: Any, **options: Any) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _use_buffer_copies(block)

    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=contexts, **options)


@contextmanager
def _use_buffer_copies(block: nn.Module) -> Iterator[None]:
    """Swaps in copies of the block's buffers, so that recomputing does not update BatchNorm's statistics again."""
    kept = [(module, *each) for module in block.modules() for each in module.named_buffers(recurse=False)]
    for module, name, buffer in kept:
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for module, name, buffer in kept:
            module._buffers[name] = buffer
