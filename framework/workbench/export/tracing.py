"""Traces a Network into an ONNX graph.

This uses TorchScript's exporter, because the one built on torch.export fails on torchvision's detectors.
"""

import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from framework.exported.branches import inline_nms_branches
from framework.exported.onnx_file import INPUT
from framework.workbench.export.cases import Case
from framework.workbench.export.network import Network

THRESHOLD = "score_threshold"

_OPSET = 17


def trace(network: Network, example: Case, cases: Sequence[Case]) -> onnx.ModelProto:
    """Returns the graph, whose height and width are free if the `cases` that will check it have several sizes.

    Where the network has a threshold, that is a second input, so that the check can move it.
    """
    any_size = len({case.size for case in cases}) > 1
    inputs = {INPUT: example.images}
    if example.threshold is not None:
        inputs[THRESHOLD] = torch.tensor(example.threshold)
    free = ({0: "batch"} if network.is_batched else {}) | ({2: "height", 3: "width"} if any_size else {})
    rows = {0: network.task.export_rows}
    file = io.BytesIO()
    with ExitStack() as stack:
        # The tracer warns of every number that might be fixed. The check shows whether one is.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(_silence_stdout())
        stack.enter_context(torch.no_grad())
        for layer in network.modules():
            if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size not in (1, (1, 1)):
                stack.enter_context(layer.register_forward_hook(_pool_by_matmul, prepend=True))
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(example.expected),
            dynamic_axes=None if network.batch else {INPUT: free} | dict.fromkeys(example.expected, rows),
            opset_version=_OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    inline_nms_branches(model.graph)
    _declare_fixed_sizes(model, [example, *cases], 0 if network.batch else 1)
    return model


def fix_threshold(model: onnx.ModelProto, threshold: float) -> None:
    """Turns the threshold from an input into a constant."""
    model.graph.input.remove(next(each for each in model.graph.input if each.name == THRESHOLD))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(threshold, dtype=np.float32), THRESHOLD))


@contextmanager
def _silence_stdout() -> Iterator[None]:
    """Hides the graph that a failing exporter prints from C++, whatever its `verbose`."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _declare_fixed_sizes(model: onnx.ModelProto, cases: Sequence[Case], first_axis: int) -> None:
    """Writes the output sizes that are the same in all cases, such as a box's 4, which the exporter loses track of."""
    for output in model.graph.output:
        shapes = [case.expected[output.name].shape[first_axis:] for case in cases]
        for dimension, *sizes in zip(output.type.tensor_type.shape.dim[first_axis:], *shapes, strict=False):
            if len(set(sizes)) == 1:
                dimension.dim_value = sizes[0]


def _pool_by_matmul(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Computes adaptive average pooling as two matrix products, which work at any input size.

    ONNX has no such operator, and the exporter's own needs a fixed input size that is a multiple of the output's.
    """

    def means(axis: int) -> Tensor:
        wanted = layer.output_size if isinstance(layer.output_size, int) else layer.output_size[axis]
        length = inputs[0].shape[axis + 2]
        count = length if wanted is None else wanted
        places, windows = torch.arange(length), torch.arange(count)[:, None]
        inside = (((places + 1) * count > windows * length) & (places * count < (windows + 1) * length)).float()
        return inside / inside.sum(1, keepdim=True)

    return means(0) @ inputs[0] @ means(1).T
