"""The multi-label classification task."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from framework import TASKS, SampleInfo, UserError

from .commands import MultiLabelCommands


@TASKS.register("multi_label")
class MultiLabel(MultiLabelCommands):
    """Any number of classes for each image. The model gets (N, K) zeros and ones, and predicts (N, K) logits.

    A dataset's target is a list of integer labels, a dict with those as `labels`, or K floats or booleans.
    """

    evaluators = ("multi_label",)
    dataset = "multi_label"
    needs_classes = True
    fields = ("labels",)
    has_spatial_targets = False

    def relabel(self, target: Any, label_map: Tensor) -> Tensor:
        own = _multi_hot(target, len(label_map))
        # A test set may declare classes that the model lacks, if no image has them.
        known = label_map >= 0
        return torch.zeros(len(self.classes)).index_put_((label_map[known],), own[known])

    def mirror_outputs(self, outputs: Tensor, images: Any, label_map: Tensor) -> Tensor:
        return outputs[:, label_map.to(outputs.device)]

    def merge_views(self, predictions: Sequence[Tensor], is_mirrored: Sequence[bool]) -> Tensor:
        return torch.stack(list(predictions)).mean(0)

    def before_transforms(self, sample: tuple[Any, Any], info: SampleInfo) -> tuple[Any, Tensor]:
        image, target = sample
        if info.mode == "predict":
            return image, torch.zeros(len(self.classes))
        if info.label_map is None:
            target = _multi_hot(target, len(getattr(info.dataset, "classes", self.classes)))
        # The dataset's classes are the model's first ones.
        return image, functional.pad(target, (0, len(self.classes) - len(target)))


def _multi_hot(target: Any, num_classes: int) -> Tensor:
    """Returns a target of any accepted form as (K,) floats."""
    is_of_objects = isinstance(target, Mapping)
    try:
        values = torch.as_tensor(target["labels"] if isinstance(target, Mapping) else target).flatten()
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise UserError(f"its target is {target!r}, not a list of labels, or a float for each class.") from None
    result = torch.zeros(num_classes)
    if values.is_floating_point() or values.dtype == torch.bool:
        if len(values) not in (0, num_classes) or not ((values >= 0) & (values <= 1)).all():
            raise UserError(f"its target is {values.tolist()}, not {num_classes} values from 0 to 1.")
        result[: len(values)] = values.float()
        return result
    if not is_of_objects and len(values.unique()) < len(values):
        raise UserError(
            f"its labels {values.tolist()} repeat. If they are a 0 or 1 for each class, give them as floats."
        )
    if not ((values >= 0) & (values < num_classes)).all():
        raise UserError(f"it has the labels {values.tolist()}, but labels run from 0 to {num_classes - 1}.")
    return result.index_fill_(0, values.long(), 1)
