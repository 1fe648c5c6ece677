"""Turns a float graph into an int8 one, in ONNX's QDQ form, which onnxruntime and OpenVINO both fuse.

Weights are signed and have a scale for each output channel. Activations are unsigned and have one for each tensor.
"""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from framework.exported.branches import all_nodes
from framework.exported.onnx_file import INPUT
from framework.exported.onnx_runtime import OnnxRuntime, import_onnxruntime

_KEEP_RANGE = ("MaxPool", "Resize")  # their output has the scale of their input
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SELECTING = ("Shape", "TopK", "NonMaxSuppression", "NonZero")
_LARGEST_BIAS = 2**30


class Quantiser:
    """Measures the ranges of a graph's activations once, and then writes it with any of its layers in int8.

    Attributes:
        layers: the name of the weight of each convolution and linear layer that can be in int8, in the graph's order.
            A model's last layers are not among them: they cost little time, and their outputs need the precision.
    """

    def __init__(self, content: bytes, inputs: Iterable[Tensor]) -> None:
        self._model = _fold_constants(content)
        graph = self._model.graph
        self._constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self.layers = list(dict.fromkeys(node.input[1] for node in self._inner_layers()))
        self._ranges = self._measure_ranges(list(self._plan(self.layers)[1]), inputs) if self.layers else {}

    def __call__(self, in_float: Collection[str] = ()) -> ModelProto:
        """Returns the graph with all `layers` in int8 but those `in_float`."""
        layers = [name for name in self.layers if name not in in_float]
        in_int8, tensors = self._plan(layers)
        model = ModelProto()
        model.CopyFrom(self._model)
        writer, originals = _Writer(), list(self._model.graph.node)
        scales = {name: _scale_and_zero(*self._ranges[source]) for name, source in tensors.items()}
        produced = {self._result_of(node) for node in originals if node.output[0] in in_int8}
        if INPUT in scales:
            writer.add_activation(INPUT, *scales[INPUT])
        for original in originals:
            node, is_int8 = NodeProto(), original.output[0] in in_int8
            node.CopyFrom(original)
            if is_int8 and self._is_layer(node):
                sharing = [each for each in self._readers[node.input[1]] if each.output[0] in in_int8]
                smallest = min(scales[each.input[0]][0] for each in sharing)
                writer.add_parameters(node, self._constants, scales[node.input[0]][0], smallest)
            for place, name in enumerate(original.input):
                if name in produced or (is_int8 and name in scales):
                    node.input[place] = _rounded(name)
            writer.nodes.append(node)
            for name in scales.keys() & set(node.output):
                writer.add_activation(name, *scales[name])
        used = {name for node in all_nodes(writer.nodes) for name in node.input}
        used |= {each.name for each in model.graph.output}
        del model.graph.node[:], model.graph.initializer[:]
        model.graph.node.extend(writer.nodes)
        model.graph.initializer.extend(each for each in self._model.graph.initializer if each.name in used)
        model.graph.initializer.extend(writer.constants)
        return model

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in ("Conv", "Gemm") or not all(name in self._constants for name in node.input[1:]):
            return False
        values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        is_linear = values.get("transB") == 1 and values.get("alpha", 1) == values.get("beta", 1) == 1
        return node.op_type == "Conv" or is_linear

    def _inner_layers(self) -> list[NodeProto]:
        """Returns the layers whose results go into a further layer, and not only by way of a selection of rows."""
        feeds_layer: set[str] = set()
        found = []
        for node in reversed(self._model.graph.node):
            is_inner = not feeds_layer.isdisjoint(node.output)
            if is_inner and self._is_layer(node):
                found.append(node)
            if is_inner and node.op_type == "RoiAlign":
                feeds_layer.add(node.input[0])
            elif node.op_type in _WEIGHTED or (is_inner and node.op_type not in _SELECTING):
                feeds_layer.update(node.input)
        return found[::-1]

    def _plan(self, layers: Collection[str]) -> tuple[set[str], dict[str, str]]:
        """Returns the int8 nodes, by their first output, and each int8 tensor with the tensor whose range it has."""
        nodes: set[str] = set()
        tensors: dict[str, str] = {}
        produced: set[str] = set()
        for node in self._model.graph.node:
            result = self._result_of(node)
            if self._is_layer(node) and node.input[1] in layers:
                tensors.setdefault(node.input[0], node.input[0])
                tensors[result] = result
            elif node.op_type == "Add" and produced.issuperset(node.input):
                tensors[result] = result
            elif node.op_type in _KEEP_RANGE and node.input[0] in produced:
                tensors[result] = tensors[node.input[0]]
            else:
                continue
            nodes.add(node.output[0])
            produced.add(result)
        return nodes, tensors

    def _result_of(self, node: NodeProto) -> str:
        """Returns a node's output, after the ReLU if that is all that reads it."""
        readers = self._readers[node.output[0]]
        is_fused = node.op_type not in _KEEP_RANGE and [each.op_type for each in readers] == ["Relu"]
        return readers[0].output[0] if is_fused else node.output[0]

    def _measure_ranges(self, names: list[str], inputs: Iterable[Tensor]) -> dict[str, tuple[float, float]]:
        """Returns the mean over the inputs of each tensor's extremes, which one odd image hardly moves."""
        model = ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[:]
        for name in names:
            for operator in ("ReduceMin", "ReduceMax"):
                extreme = f"{name}/{operator}"
                model.graph.node.append(helper.make_node(operator, [name], [extreme], keepdims=0))
                model.graph.output.append(helper.make_tensor_value_info(extreme, onnx.TensorProto.FLOAT, []))
        runtime = OnnxRuntime(model.SerializeToString(), torch.get_num_threads())
        extremes = np.array([list(runtime({INPUT: pixels.numpy()}).values()) for pixels in inputs])
        means = np.ma.masked_invalid(extremes).mean(0).filled(0)  # a tensor with no rows has infinite ones
        return {name: (low, high) for name, (low, high) in zip(names, means.reshape(-1, 2).tolist(), strict=True)}


class _Writer:
    """Collects the nodes of the int8 graph, and its new constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._weight_scales: dict[str, NDArray[Any]] = {}

    def add_activation(self, name: str, scale: float, zero: int) -> None:
        settings = self._add_constants(name, scale=np.array(scale, np.float32), zero=np.array(zero, np.uint8))
        self.nodes.append(helper.make_node("QuantizeLinear", [name, *settings], [f"{name}/int8"]))
        self.nodes.append(helper.make_node("DequantizeLinear", [f"{name}/int8", *settings], [_rounded(name)]))

    def add_parameters(self, node: NodeProto, values: dict[str, NDArray[Any]], scale: float, smallest: float) -> None:
        """Gives a layer integer parameters. `scale` is its input's, and `smallest` the least of all that share them."""
        name, bias = node.input[1], values[node.input[2]] if len(node.input) > 2 else None
        if name not in self._weight_scales:
            rows = values[name].reshape(len(values[name]), -1)
            # A channel whose weights have decayed to nothing still needs a scale at which its bias fits.
            least = 1e-12 if bias is None else np.abs(bias) / (smallest * _LARGEST_BIAS) + 1e-12
            steps = self._weight_scales[name] = np.maximum(np.abs(rows).max(1) / 127, least).astype(np.float32)
            self._add_integers(name, (rows / steps[:, None]).round().astype(np.int8).reshape(values[name].shape), steps)
        node.input[1] = _rounded(name)
        if bias is not None:
            own, steps = f"{node.output[0]}/bias", self._weight_scales[name] * np.float32(scale)
            self._add_integers(own, (bias / steps).round().clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32), steps)
            node.input[2] = _rounded(own)

    def _add_integers(self, name: str, integers: NDArray[Any], steps: NDArray[Any]) -> None:
        inputs = self._add_constants(name, int8=integers, scale=steps, zero=np.zeros(len(steps), integers.dtype))
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [_rounded(name)], axis=0))

    def _add_constants(self, prefix: str, **values: NDArray[Any]) -> list[str]:
        self.constants += [numpy_helper.from_array(value, f"{prefix}/{name}") for name, value in values.items()]
        return [f"{prefix}/{name}" for name in values]


def _rounded(name: str) -> str:
    return f"{name}/rounded"


def _scale_and_zero(low: float, high: float) -> tuple[float, int]:
    """Returns the step and the zero point with which a byte spans a range.

    A range with negative values is made symmetric, since OpenVINO then needs no subtraction. It is still stored
    unsigned, since onnxruntime fuses fewer layers around signed bytes.
    """
    return (high / 255 or 1.0, 0) if low >= 0 else (max(-low, high) / 127, 128)


def _fold_constants(content: bytes) -> ModelProto:
    """Returns the graph with its constants computed, and frozen norms folded into convolutions. It stays plain ONNX."""
    onnxruntime, original = import_onnxruntime(), onnx.load_from_string(content)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        folded = onnx.load(options.optimized_model_filepath).graph
    del original.graph.node[:], original.graph.initializer[:], original.graph.value_info[:]
    original.graph.node.extend(folded.node)
    original.graph.initializer.extend(folded.initializer)
    return original
