"""From a Network to an ONNX graph.

It is traced by TorchScript's exporter: the one built on torch.export fails on torchvision's detectors.
"""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from framework.workbench.export.cases import Case
from framework.workbench.export.network import Network

INPUT, THRESHOLD = "images", "score_threshold"

_OPSET = 17


def traced(network: Network, example: Case, any_size: bool) -> onnx.ModelProto:
    """Where the network has a threshold, that is a second input, so that the check can move it."""
    inputs = {INPUT: example.images}
    if example.threshold is not None:
        inputs[THRESHOLD] = torch.tensor(example.threshold)
    free = ({} if network.detects else {0: "batch"}) | ({2: "height", 3: "width"} if any_size else {})
    rows = {0: "detections" if network.detects else "batch"}
    file = io.BytesIO()
    with ExitStack() as stack:
        # The tracer warns of every number that might be fixed. The check shows whether one is.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(_without_output())
        stack.enter_context(torch.no_grad())
        for layer in network.modules():
            if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size not in (1, (1, 1)):
                stack.enter_context(layer.register_forward_hook(_pooled_by_products, prepend=True))
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(example.expected),
            dynamic_axes={INPUT: free} | dict.fromkeys(example.expected, rows),
            opset_version=_OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    _state_shapes(model, example)
    return model


def fix_threshold(model: onnx.ModelProto, threshold: float) -> None:
    """Turns that input into a constant."""
    model.graph.input.remove(next(each for each in model.graph.input if each.name == THRESHOLD))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(threshold, dtype=np.float32), THRESHOLD))


@contextmanager
def _without_output() -> Iterator[None]:
    """When it fails, the exporter prints the whole graph from C++, and `verbose` does not stop that."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _state_shapes(model: onnx.ModelProto, example: Case) -> None:
    """The exporter loses track of sizes that never change, such as a box's 4."""
    for output in model.graph.output:
        if output.name in ("logits", "boxes", "box_masks", "keypoints", "keypoints_scores"):
            sizes = example.expected[output.name].shape
            for dimension, size in zip(output.type.tensor_type.shape.dim[1:], sizes[1:], strict=False):
                dimension.dim_value = size


def _pooled_by_products(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """ONNX has no adaptive pooling, and the exporter's stand-in needs a fixed size that the output's divides."""

    def means(axis: int) -> Tensor:
        wanted = layer.output_size if isinstance(layer.output_size, int) else layer.output_size[axis]
        length = inputs[0].shape[axis + 2]
        count = length if wanted is None else wanted
        places, windows = torch.arange(length), torch.arange(count)[:, None]
        inside = (((places + 1) * count > windows * length) & (places * count < (windows + 1) * length)).float()
        return inside / inside.sum(1, keepdim=True)

    return means(0) @ inputs[0] @ means(1).T
