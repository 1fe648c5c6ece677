"""Compares onnxruntime's outputs with PyTorch's."""

from contextlib import ExitStack
from typing import Any

import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from framework.workbench.export.cases import Case
from framework.workbench.export.network import Network, Outputs
from framework.workbench.export.tracing import INPUT, THRESHOLD

_TOLERANCE = 1e-4  # times the largest value, where that is above 1
_UNPAIRED_FRACTION = 0.02
_ROUNDING, _TRIALS = 2e-6, 6


class Mismatch(Exception):
    """Raised when the exported graph computes something else than the model."""


class Session:
    """Runs an ONNX model under onnxruntime."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # it would print each error that it raises
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, case: Case) -> Outputs:
        inputs = {INPUT: case.images, THRESHOLD: torch.tensor(case.threshold or 0.0)}
        feed = {each.name: inputs[each.name].contiguous().numpy() for each in self._session.get_inputs()}
        try:
            values = self._session.run(list(case.expected), feed)
        except Exception as error:  # onnxruntime's have no narrower base
            cause = str(error).partition(" Status Message:")[0]  # the rest points into its C++ source
            raise Mismatch(f"onnxruntime fails on {case}: {cause.rstrip('.')}.") from None
        return {name: torch.from_numpy(value) for name, value in zip(case.expected, values, strict=True)}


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
    pair_rows = network.task.pair_rows
    same, unpaired = pair_rows(case.expected, actual)
    allowed = _UNPAIRED_FRACTION * (2 * same + unpaired)
    trials = (pair_rows(case.expected, _run_with_rounding_noise(network, case, seed))[1] for seed in range(_TRIALS))
    if unpaired > allowed and not any(unpaired <= allowed + 2 * own for own in trials):
        first = next(iter(actual))
        raise Mismatch(
            f"on {case}, PyTorch has {len(case.expected[first])} {network.task.export_rows} and onnxruntime "
            f"{len(actual[first])}, of which {same} are the same."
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
