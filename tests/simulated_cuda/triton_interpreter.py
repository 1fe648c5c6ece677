"""Running Triton's kernels by its interpreter, in a process that may also compile them.

TRITON_INTERPRET does that for a whole process, and only if it is set before Triton is imported.
"""

import functools
import types
from contextlib import contextmanager
from unittest import mock

import triton.language as tl
from triton.runtime import JITFunction, interpreter

_LARGE_BLOCK = {"roi_align_kernel": 4096, "polygons_kernel": 64}


@contextmanager
def interpreting(large_blocks=False):
    """Interprets the kernels launched in the block. The time goes by the program, so `large_blocks` makes it few."""

    def run(kernel, *arguments, grid, warmup, **options):
        if large_blocks and kernel.fn.__name__ in _LARGE_BLOCK:
            options["BLOCK"] = _LARGE_BLOCK[kernel.fn.__name__]
        # The interpreter patches only the modules that a function names. Triton's own functions name `core`.
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core}))
        try:
            _interpreted(kernel.fn).run(*arguments, grid=grid, warmup=warmup, **options)
        finally:
            patches.restore()

    def call(function, *arguments, **options):
        return _interpreted(function.fn).rewrite()(*arguments, **options)

    with mock.patch.object(JITFunction, "run", run), mock.patch.object(JITFunction, "__call__", call):
        yield


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)
