"""The classification task. Like the modules that it imports from this folder, it uses only public names."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from framework import TASKS, Plan, SampleInfo, UserError

from .commands import ClassificationCommands
from .mistakes import ClassifierMistakes

if TYPE_CHECKING:
    from framework import Survey


@TASKS.register("classification")
class Classification(ClassificationCommands):
    """One class for each image. A target is an integer label, and the model predicts (N, K) logits."""

    evaluators = ("accuracy",)
    dataset = "classification"
    needs_classes = True
    has_spatial_targets = False
    allows_shortcuts = True

    @staticmethod
    def plan(survey: "Survey") -> Plan | None:
        from .plan import plan_classification

        return plan_classification(survey)

    def check_dataset(self, dataset: Any) -> None:
        if "boxes" in getattr(dataset, "fields", ()):
            raise UserError('it has boxes, but that is a classifier. A detector is registered with task="detection".')

    def relabel(self, target: Any, label_map: Tensor) -> int:
        return int(label_map[_check_label(target, len(label_map))])

    def mirror_outputs(self, outputs: Tensor, images: Any, label_map: Tensor) -> Tensor:
        return outputs[:, label_map.to(outputs.device)]

    def merge_views(self, predictions: Sequence[Tensor], is_mirrored: Sequence[bool]) -> Tensor:
        return torch.stack(list(predictions)).mean(0)

    def before_transforms(self, sample: tuple[Any, Any], info: SampleInfo) -> tuple[Any, Any]:
        return (sample[0], 0) if info.mode == "predict" else sample

    def after_transforms(self, sample: tuple[Any, Any], info: SampleInfo) -> tuple[Any, int]:
        image, target = sample
        return image, 0 if info.mode == "predict" else _check_label(target, len(self.classes))

    def rank_mistakes(self) -> ClassifierMistakes:
        return ClassifierMistakes(self.classes)


def _check_label(target: Any, num_classes: int) -> int:
    try:
        label = operator.index(target)
    except TypeError:
        label = -1
    if not 0 <= label < num_classes:
        raise UserError(f"it has the label {target!r}, not an integer from 0 to {num_classes - 1}.")
    return label
