"""Compares onnxruntime's outputs with PyTorch's."""

from contextlib import ExitStack
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from framework.exported.onnx_file import INPUT
from framework.exported.onnx_runtime import OnnxRuntime
from framework.workbench.export.cases import Case
from framework.workbench.export.network import Network, Outputs
from framework.workbench.export.tracing import THRESHOLD

_TOLERANCE = 1e-4  # times the largest value, where that is above 1
_UNPAIRED_FRACTION = 0.02
_ROUNDING, _TRIALS = 2e-6, 6


class Mismatch(Exception):
    """Raised when the exported graph computes something else than the model."""


class Session:
    """Runs an ONNX model under onnxruntime."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._runtime = OnnxRuntime(model.SerializeToString(), torch.get_num_threads())
        self._inputs = [each.name for each in model.graph.input]

    def __call__(self, case: Case) -> Outputs:
        inputs = {INPUT: case.images, THRESHOLD: torch.tensor(case.threshold or 0.0)}
        feed = {name: inputs[name].contiguous().numpy() for name in self._inputs}
        try:
            values = self._runtime(feed)
        except Exception as error:  # onnxruntime's have no narrower base
            cause = str(error).partition(" Status Message:")[0]  # the rest points into its C++ source
            raise Mismatch(f"onnxruntime fails on {case}: {cause.rstrip('.')}.") from None
        return {name: torch.from_numpy(values[name]) for name in case.expected}


def compare_values(case: Case, actual: Outputs) -> float:
    """Compares the outputs element by element, and returns the largest difference."""
    largest = 0.0
    for name, expected in case.expected.items():
        subject = f"for {case}, onnxruntime's {name if name.endswith('s') else f'values of {name}'}"
        if expected.shape != actual[name].shape:
            raise Mismatch(f"{subject} have the shape {tuple(actual[name].shape)}, not {tuple(expected.shape)}.")
        if expected.numel():
            difference = float((expected.double() - actual[name].double()).abs().max())
            if not difference <= _TOLERANCE * max(1.0, float(expected.double().abs().max())):
                raise Mismatch(f"{subject} differ from PyTorch's by {difference:.2g}.")
            largest = max(largest, difference)
    return largest


def compare_rows(network: Network, case: Case, actual: Outputs) -> int:
    """Compares outputs whose rows may come in any order, and returns how many rows are the same.

    Where scores nearly tie, rounding decides which rows are kept. So onnxruntime may differ from PyTorch about as much
    as PyTorch differs from itself when it rounds differently.
    """

    def pair_rows(expected: Outputs, other: Outputs) -> tuple[int, int]:
        pairs = list(map(network.task.pair_rows, network.by_image(expected), network.by_image(other)))
        return sum(same for same, _ in pairs), sum(unpaired for _, unpaired in pairs)

    def count_rows(outputs: Outputs) -> int:
        return sum(len(next(iter(each.values()))) for each in network.by_image(outputs))

    same, unpaired = pair_rows(case.expected, actual)
    allowed = _UNPAIRED_FRACTION * (2 * same + unpaired)
    trials = (pair_rows(case.expected, _run_with_rounding_noise(network, case, seed))[1] for seed in range(_TRIALS))
    if unpaired > allowed and not any(unpaired <= allowed + 2 * own for own in trials):
        raise Mismatch(
            f"on {case}, PyTorch has {count_rows(case.expected)} {network.task.export_rows} and onnxruntime "
            f"{count_rows(actual)}, of which {same} are the same."
        )
    return same


@torch.no_grad()
def _run_with_rounding_noise(network: Network, case: Case, seed: int) -> Outputs:
    """Returns PyTorch's outputs after changing the last bits of the output of each layer that has weights."""
    generator = torch.Generator().manual_seed(seed)

    def add_noise(layer: nn.Module, inputs: object, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        return output * (1 + _ROUNDING * torch.randn(output.shape, generator=generator))

    with ExitStack() as hooks:
        for layer in network.modules():
            if list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(add_noise))
        return network(case.images, case.threshold)
