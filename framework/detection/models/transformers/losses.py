"""Computes transformers' detection losses in fp32, and as means over the global batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework import comm

from .family import Counts, Family


def loss_in_fp32(function: Callable[..., Any], family: Family, *arguments: Any, **options: Any) -> Any:
    """Calls a network's `loss_function` outside autocast.

    Outputs that are not finite make the losses NaN, for the loss scaler or the guard. transformers would raise.
    """
    logits, labels, device, boxes, config, *others = arguments
    given: list[Tensor] = []

    def convert(value: Any, is_logits: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        given.append(value := value.float())
        return family.limit_logits(value.nan_to_num(0, 0, 0)) if is_logits else value.nan_to_num(0, 0, 0)

    others = [convert(value, is_logits=place % 2 == 0) for place, value in enumerate(others)]  # logits, then boxes
    options = {name: convert(value) for name, value in options.items()}
    with torch.autocast(device.type, enabled=False):
        loss, losses, auxiliary = function(
            convert(logits, is_logits=True), labels, device, convert(boxes), config, *others, **options
        )
    zero_or_nan = torch.stack([(0 * each).sum() for each in given]).sum()
    first = next(iter(losses))
    return loss + zero_or_nan, losses | {first: losses[first] + zero_or_nan}, auxiliary


def share_over_processes(losses: dict[str, Tensor], family: Family, own: Counts) -> dict[str, Tensor]:
    """Rescales this process's losses, so that their mean over all images is the loss of the global batch.

    transformers divides by the boxes of one process, or by their mean. A process with few boxes would count for more.
    It is collective. Without gradients, as for the validation loss, each batch stands for itself.
    """
    if (processes := comm.world_size()) == 1:
        return losses
    counts = torch.tensor([0, 0] if comm.is_dummy_batch() else own, device=next(iter(losses.values())).device)
    everyone = Counts(*comm.all_reduce(counts).tolist())
    pooled = everyone if torch.is_grad_enabled() and everyone.images else own
    return {
        name: loss
        * (family.applied_normaliser(name, own, everyone, processes) / own.images)
        * (pooled.images / family.normaliser(name, pooled))
        for name, loss in losses.items()
    }
