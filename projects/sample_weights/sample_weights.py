"""Classification in which each image has a weight in the loss, as a further field of its target."""

from collections import Counter
from typing import Annotated, Any

from torch import Tensor
from torch.nn import functional

from framework import DATASETS, MODELS, TASKS, SampleInfo


@TASKS.register("weighted_classification")
class WeightedClassification(TASKS.get("classification")):  # type: ignore[misc]
    """A target is {"label", "weight"}, or a plain label with the weight 1. Evaluation does without the weights."""

    def relabel(self, target: Any, label_map: Tensor) -> dict[str, Any]:
        target = _as_dict(target)
        return target | {"label": super().relabel(target["label"], label_map)}

    def after_transforms(self, sample: tuple[Any, Any], info: SampleInfo) -> tuple[Any, Any]:
        target = _as_dict(sample[1])
        image, label = super().after_transforms((sample[0], target["label"]), info)
        return image, {"label": label, "weight": float(target["weight"])} if info.mode == "train" else label

    def target_to_records(self, target: Any) -> list[dict[str, Any]]:
        return super().target_to_records(_as_dict(target)["label"])


def _as_dict(target: Any) -> dict[str, Any]:
    return target if isinstance(target, dict) else {"label": target, "weight": 1.0}


@MODELS.register("weighted_classifier", task="weighted_classification", channels_last=True)
class WeightedClassifier(MODELS.get("classifier")):  # type: ignore[misc]
    """The built-in classifier, with each image's cross-entropy multiplied by its weight."""

    def forward(self, images: Tensor, targets: dict[str, Tensor] | None = None) -> Tensor | dict[str, Tensor]:
        logits = super().forward(images)
        if not self.training or targets is None:
            return logits
        losses = functional.cross_entropy(
            logits, targets["label"], reduction="none", label_smoothing=self.label_smoothing
        )
        # Not divided by the weights' sum, which would depend on how the batch is split.
        return {"loss_cls": (losses * targets["weight"].float()).mean()}


@DATASETS.register("class_balanced")
class ClassBalanced:
    """Weighs another dataset's images by their class's count to the power `-power`, scaled to a mean of 1."""

    def __init__(self, dataset: Annotated[Any, DATASETS], power: float = 1.0) -> None:
        self.dataset, self.classes = dataset, dataset.classes
        counts = Counter(dataset[index][1] for index in range(len(dataset)))
        mean = sum(count ** (1 - power) for count in counts.values()) / len(dataset)
        self.weights = {label: count**-power / mean for label, count in counts.items()}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        image, label = self.dataset[index]
        return image, {"label": label, "weight": self.weights[label]}
