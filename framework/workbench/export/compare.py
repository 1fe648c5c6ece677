"""Comparing what onnxruntime computes with what PyTorch does."""

from contextlib import ExitStack
from typing import Any

import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from framework.workbench.export.cases import Case
from framework.workbench.export.network import Network, Outputs
from framework.workbench.export.tracing import INPUT, THRESHOLD

_LOGITS = 1e-4  # of the largest logit, where that is above 1
_TOLERANCES = {"labels": 0.0, "scores": 1e-3, "boxes": 0.1, "keypoints": 0.1}
_OTHER_TOLERANCE = 1e-2
_STRAY_SHARE = 0.02  # of the detections, or of the values of a mask
_ROUNDING, _TRIALS = 2e-6, 6


class Mismatch(Exception):
    """The graph is not the model."""


class Session:
    """An ONNX model under onnxruntime."""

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


def compare_logits(case: Case, got: Outputs) -> float:
    """Returns the largest difference."""
    ours, theirs = case.expected["logits"], got["logits"]
    if ours.shape != theirs.shape:
        raise Mismatch(
            f"for {case}, onnxruntime's logits have the shape {tuple(theirs.shape)}, not {tuple(ours.shape)}."
        )
    difference = float((ours - theirs).abs().max())
    if not difference <= _LOGITS * max(1.0, float(ours.abs().max())):
        raise Mismatch(f"for {case}, onnxruntime's logits differ from PyTorch's by {difference:.2g}.")
    return difference


def compare_detections(network: Network, case: Case, got: Outputs) -> int:
    """Returns how many are the same.

    Where scores nearly tie, rounding decides which detections are kept. So onnxruntime may differ from PyTorch about
    as much as PyTorch differs from itself when it rounds otherwise.
    """
    same, strays = _paired(case.expected, got)
    allowed = _STRAY_SHARE * (2 * same + strays)
    trials = (_paired(case.expected, _rounded_otherwise(network, case, seed))[1] for seed in range(_TRIALS))
    if strays > allowed and not any(strays <= allowed + 2 * own for own in trials):
        raise Mismatch(
            f"on {case}, PyTorch has {len(case.expected['boxes'])} detections and onnxruntime {len(got['boxes'])}, "
            f"of which {same} are the same."
        )
    return same


def _paired(ours: Outputs, theirs: Outputs) -> tuple[int, int]:
    """The pairs of detections that agree in every output, and the detections that are left over."""
    counts = [len(each["boxes"]) for each in (ours, theirs)]
    if any(len(theirs[name]) != counts[1] for name in theirs if ours[name].shape[:1] == (counts[0],)):
        return 0, sum(counts) + 1
    if not all(counts) or ours["boxes"].shape[1:] != theirs["boxes"].shape[1:]:
        return 0, sum(counts)
    near = (ours["boxes"][:, None] - theirs["boxes"]).abs().amax(2) <= _TOLERANCES["boxes"]
    names = [name for name in ours if ours[name].shape[:1] == (counts[0],)]
    rows, columns = set(), set()
    for row, column in near.nonzero().tolist():
        is_free = row not in rows and column not in columns
        if is_free and all(_agree(name, ours[name][row], theirs[name][column]) for name in names):
            rows.add(row)
            columns.add(column)
    return len(rows), sum(counts) - 2 * len(rows)


def _agree(name: str, ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    close = (ours.float() - theirs.float()).abs() <= _TOLERANCES.get(name, _OTHER_TOLERANCE)
    if name == "masks":  # a few pixels on the edge of one that has been cut at a threshold
        return int((~close).sum()) <= _STRAY_SHARE * int(ours.count_nonzero())
    return bool(close.all())


@torch.no_grad()
def _rounded_otherwise(network: Network, case: Case, seed: int) -> Outputs:
    """PyTorch's result with a change in the last bits of what each layer with weights gives."""
    generator = torch.Generator().manual_seed(seed)

    def disturbed(layer: nn.Module, inputs: object, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        return output * (1 + _ROUNDING * torch.randn(output.shape, generator=generator))

    with ExitStack() as hooks:
        for layer in network.modules():
            if list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(disturbed))
        return network(case.images, case.threshold)
