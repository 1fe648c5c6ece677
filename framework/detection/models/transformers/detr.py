"""DETR (Carion and others, 2020), whose classes share a softmax with "no object"."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .class_regression import Queries
from .family import (
    Counts,
    Family,
    Fp32Linear,
    Stage,
    added_to,
    start_at_prior,
    sum_by_kind,
    take_rows,
)

_HEAD = "class_labels_classifier"


class ClassHead(Fp32Linear):
    """Gives a logit for each class, and one for "no object".

    Its rows after the classes' are the trained classes that the data lacks, and last the trained "no object". All of
    those count as no object: dropped, their share would go to the known classes. A new class's row gives its odds
    against all trained rows together, so it need not outbid a trained class that the model mistakes its objects for.
    """

    is_new: Tensor

    def __init__(self, width: int, classes: int, background_rows: int) -> None:
        super().__init__(width, classes + background_rows)
        self.classes = classes
        self.register_buffer("is_new", torch.arange(self.out_features) < classes)
        start_at_prior([self])

    def forward(self, features: Tensor) -> Tensor:
        logits = super().forward(features)
        logits = logits + self.is_new * logits.masked_fill(self.is_new, -math.inf).logsumexp(-1, keepdim=True)
        return torch.cat([logits[..., : self.classes], logits[..., self.classes :].logsumexp(-1, keepdim=True)], -1)

    def objectness(self, features: Tensor) -> Tensor:
        return 1 - super().forward(features).masked_fill(self.is_new, -math.inf).softmax(-1)[..., -1]


class Detr(Family):
    is_softmax = has_pixel_mask = True
    # The ResNet's stem and first stage, as DETR's authors froze them, under timm's names and under transformers'.
    frozen = tuple(f"model.backbone.model.{part}.*" for part in ("conv1", "layer1", "embedder", "encoder.stages.0"))

    def __init__(self, network: Any, background_rows: int) -> None:
        super().__init__(network, background_rows)
        network.class_labels_classifier = ClassHead(self.config.d_model, self.config.num_labels, background_rows)
        Fp32Linear.replace_last(network.bbox_predictor.layers)

    def adapt_state(self, state: dict[str, Tensor], rows: Sequence[int | None]) -> dict[str, Tensor]:
        rows = [*rows, *sorted(set(range(len(state[f"{_HEAD}.bias"]))) - set(rows))]
        head = self.network.class_labels_classifier
        return state | {
            f"{_HEAD}.weight": take_rows(state[f"{_HEAD}.weight"], rows, head.weight.detach()),
            f"{_HEAD}.bias": take_rows(state[f"{_HEAD}.bias"], rows, head.bias.detach()),
            f"{_HEAD}.is_new": torch.tensor([row is None for row in rows]),
        }

    def weigh_losses(self, outputs: Any) -> dict[str, Tensor]:
        boxes = {"loss_bbox": self.config.bbox_loss_coefficient, "loss_giou": self.config.giou_loss_coefficient}
        return sum_by_kind(outputs.loss_dict, {"loss_ce": 1, **boxes})

    def normaliser(self, loss: str, batch: Counts) -> float:
        if loss != "loss_ce":
            return super().normaliser(loss, batch)
        queries = batch.images * self.config.num_queries
        matched = min(batch.boxes, queries)
        return matched + self.config.eos_coefficient * (queries - matched)

    def stages(self, labels: Sequence[int]) -> list[Stage]:
        head = self.network.class_labels_classifier

        def decoder(run: Callable[[], Any]) -> dict[nn.Linear, Queries]:
            outputs = run()
            features, logits = outputs.last_hidden_state[0], outputs.logits[0]
            others = logits.index_fill(1, torch.tensor(labels, device=logits.device), -math.inf).logsumexp(1)
            offsets = added_to(logits, head, features, labels[0]) - others
            return {head: Queries(features, outputs.pred_boxes[0], offsets, head.objectness(features))}

        return [decoder]
