"""The built-in box losses.

A box loss gets `predicted` and `target`, with a row for each foreground box, and returns a value for each row, which
the model weighs and normalises. Both have `boxes` (F, 4) in pixels, and `deltas` as the box coder encodes them.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from ...keys import BOX_LOSSES
from ...ops.boxes import box_area
from .box_coders import BoxCoder
from .sizes import check_size

_EPSILON = 1e-7


class CodedBoxes(NamedTuple):
    boxes: Tensor
    deltas: Tensor


BoxLoss = Callable[[CodedBoxes, CodedBoxes], Tensor]


def box_loss_rows(loss: BoxLoss, coder: BoxCoder, deltas: Tensor, references: Tensor, objects: Tensor) -> Tensor:
    """Returns the loss of the `deltas` that were predicted from `references` for `objects`, all with F rows."""
    predicted = CodedBoxes(coder.decode(deltas, references), deltas)
    return loss(predicted, CodedBoxes(objects, coder.encode(objects, references)))


@BOX_LOSSES.register("l1", check_arg=check_size)
def l1(predicted: CodedBoxes, target: CodedBoxes, weight: float = 1.0) -> Tensor:
    """The absolute error of the deltas."""
    return weight * (predicted.deltas - target.deltas).abs()


@BOX_LOSSES.register("smooth_l1", check_arg=check_size)
def smooth_l1(predicted: CodedBoxes, target: CodedBoxes, beta: float = 1 / 9, weight: float = 1.0) -> Tensor:
    """The absolute error of the deltas, but quadratic where that is under `beta`."""
    return weight * functional.smooth_l1_loss(predicted.deltas, target.deltas, reduction="none", beta=beta)


@BOX_LOSSES.register("giou", check_arg=check_size)
def giou(predicted: CodedBoxes, target: CodedBoxes, weight: float = 1.0) -> Tensor:
    """One less the boxes' generalised IoU (Rezatofighi et al., 2019)."""
    # Not torchvision's, which waits for a GPU at each of its boolean masks.
    first, second = predicted.boxes, target.boxes
    inner = first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])
    outer = first[:, 2:].maximum(second[:, 2:]) - first[:, :2].minimum(second[:, :2])
    overlap, hull = (inner[:, 0] * inner[:, 1]).where((inner > 0).all(1), 0), outer[:, 0] * outer[:, 1]
    union = box_area(first) + box_area(second) - overlap
    return weight * (1 - (overlap / (union + _EPSILON) - (hull - union) / (hull + _EPSILON)))
