"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.errors import UserError


def recompute(blocks: Sequence[nn.Module]) -> None:
    """No wrapper goes around a block, so its weights keep their names."""
    if not blocks:
        raise UserError(
            "MODEL.ACTIVATION_CHECKPOINTING finds no repeated blocks in the model. Name their classes in MODEL.BLOCKS."
        )
    for block in blocks:
        block.__dict__["forward"] = functools.partial(_forward, block, block.forward)


def _forward(block: nn.Module, forward: Any, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    if torch.compiler.is_compiling():  # a compiled graph updates its buffers once anyway
        return checkpoint(forward, *inputs, use_reentrant=False, **options)
    contexts = lambda: (nullcontext(), _with_spare_buffers(block))  # noqa: E731
    return checkpoint(functools.partial(forward, **options), *inputs, use_reentrant=False, context_fn=contexts)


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
