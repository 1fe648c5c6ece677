"""A RoI branch that predicts the fields of each object, such as `truncated` or `colour`, and their evaluator."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou

from framework import EVALUATORS, Dataset, ObjectField, Supplied, UserError, suggest
from framework.detection import ROI_BRANCHES, Regions, RoiBranch

Objects = dict[str, Tensor]


@ROI_BRANCHES.register("attributes")
class Attributes(RoiBranch):
    """Classifies each flag and text field, and regresses each number. An object that lacks a value adds no loss.

    A detection gets the field's value under its name and, unless that is a number, its probability as `NAME_score`.

    Args:
        names: the fields to predict. By default, all of DATASETS.OBJECT_FIELDS.
        width: the size of the hidden layer, which all fields share.
        weight: multiplies the losses.
    """

    def __init__(
        self,
        in_channels: int,
        object_fields: dict[str, ObjectField],
        names: list[str] | None = None,
        width: int = 256,
        weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.fields, self.weight = _choose(object_fields, names), weight
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(in_channels * self.pooled_size**2, width), nn.ReLU())
        self.heads = nn.ModuleDict(
            {_layer_name(name): nn.Linear(width, len(field.values) or 1) for name, field in self.fields.items()}
        )

    def losses(self, features: Tensor, regions: Regions) -> Objects:
        losses = {}
        for name, outputs in self._outputs(features):
            wanted = regions.matched(name)
            if self.fields[name].kind == "number":
                # On a logarithmic scale, so that ages and prices alike give a loss of about 1.
                scaled = wanted.sign() * wanted.abs().log1p()
                loss = (outputs[:, 0] - scaled.nan_to_num()).abs() * wanted.isfinite()
            else:
                loss = functional.cross_entropy(outputs, wanted, ignore_index=-1, reduction="none")
            losses[f"loss_field_{name}"] = self.weight * loss
        return losses

    def predict(self, features: Tensor, detections: Objects) -> Objects:
        found = {}
        for name, outputs in self._outputs(features):
            if self.fields[name].kind == "number":
                found[name] = outputs[:, 0].sign() * (outputs[:, 0].abs().exp() - 1)
            else:
                probabilities, found[name] = outputs.softmax(1).max(1)
                found[f"{name}_score"] = probabilities
        return found

    def _outputs(self, features: Tensor) -> list[tuple[str, Tensor]]:
        hidden = self.hidden(features)
        return [(name, self.heads[_layer_name(name)](hidden).float()) for name in self.fields]


@EVALUATORS.register("attributes")
class AttributeScores:
    """Scores the fields of the objects that a detection of their class has found, with an IoU of at least `iou`.

    `NAME/accuracy` is in percent, and `NAME/balanced_accuracy` is its mean over the field's values. A number has
    `NAME/error`, the mean absolute one. `NAME/found` is the percentage of the objects with a value that were scored.
    """

    def __init__(
        self, test_set: Annotated[Dataset, Supplied()], names: list[str] | None = None, iou: float = 0.5
    ) -> None:
        self.fields, self.iou = _choose(test_set.vocabulary.object_fields, names), iou
        self.metrics = [f"{name}/{metric}" for name, field in self.fields.items() for metric in _metrics_of(field)]
        self.lower_is_better = [metric for metric in self.metrics if metric.endswith("/error")]
        self.higher_is_better = [metric for metric in self.metrics if metric not in self.lower_is_better]
        self.pairs: dict[str, list[list[float]]] = defaultdict(list)  # a true value and its prediction
        self.totals: dict[str, int] = defaultdict(int)

    def process(self, predictions: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
        for found, truth in zip(predictions, targets, strict=True):
            matches = list(self._match(found, truth))
            for name, field in self.fields.items():
                if name not in found or name not in truth:
                    raise UserError(f"To be scored, `{name}` has to be in DATASETS.OBJECT_FIELDS, and be predicted.")
                has_value = (truth[name] >= 0 if field.values else truth[name].isfinite()) & ~truth["iscrowd"]
                self.totals[name] += int(has_value.sum())
                self.pairs[name] += [[truth[name][g].item(), found[name][d].item()] for g, d in matches if has_value[g]]

    def compute(self) -> dict[str, float | None]:
        results: dict[str, float | None] = dict.fromkeys(self.metrics)
        for name, field in self.fields.items():
            if self.totals[name]:
                results[f"{name}/found"] = 100 * len(self.pairs[name]) / self.totals[name]
            if not self.pairs[name]:
                continue
            true, predicted = torch.tensor(self.pairs[name], dtype=torch.float64).T
            if field.kind == "number":
                results[f"{name}/error"] = (predicted - true).abs().mean().item()
            else:
                is_right = 100 * (predicted == true).double()
                recalls = torch.stack([is_right[true == value].mean() for value in true.unique()])
                results[f"{name}/accuracy"] = is_right.mean().item()
                results[f"{name}/balanced_accuracy"] = recalls.mean().item()
        return results

    def _match(self, found: dict[str, Any], truth: dict[str, Any]) -> Iterator[tuple[int, int]]:
        """Yields pairs of an object and a detection. The surest detection chooses first, as in COCO's scoring."""
        is_candidate = (found["labels"][:, None] == truth["labels"]) & ~truth["iscrowd"]
        overlaps = box_iou(found["boxes"], truth["boxes"]).where(is_candidate, -1)
        for detection in found["scores"].argsort(descending=True, stable=True).tolist() if overlaps.numel() else ():
            if overlaps[detection].max() >= self.iou:
                best = int(overlaps[detection].argmax())
                overlaps[:, best] = -1
                yield best, detection


def _choose(fields: dict[str, ObjectField], names: list[str] | None) -> dict[str, ObjectField]:
    if not fields:
        raise UserError("`attributes` needs the names of fields in DATASETS.OBJECT_FIELDS.")
    for name in (name for name in names or () if name not in fields):
        raise UserError(f"`attributes` is given {name!r}, which DATASETS.OBJECT_FIELDS lacks. {suggest(name, fields)}")
    return {name: fields[name] for name in names or fields}


def _metrics_of(field: ObjectField) -> tuple[str, ...]:
    return ("error", "found") if field.kind == "number" else ("accuracy", "balanced_accuracy", "found")


def _layer_name(name: str) -> str:
    """Returns a name that a ModuleDict takes. It refuses dots, and its own attributes, such as `type`."""
    return f"of_{name.replace('.', '/')}"
