"""Image retrieval: an embedding learns by a triplet loss, and is scored on classes that it was never trained on."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Subset

from framework import DATASETS, EVALUATORS, MODELS, TASKS, Supplied, Task, UserError, comm


@TASKS.register("retrieval")
class Retrieval(Task):
    """A target is a label, and the model predicts (N, D) embeddings of unit length."""

    evaluators = ("retrieval",)
    has_spatial_targets = False

    def __init__(self, micro_batch: Annotated[int, Supplied("SOLVER.MICRO_BATCH")]) -> None:
        if micro_batch:
            raise UserError("Triplets are mined from the whole batch, so it cannot be cut. Set SOLVER.MICRO_BATCH 0.")

    def relabel(self, target: int, label_map: Tensor) -> int:
        return int(label_map[target])


@MODELS.register("triplet_embedding", task="retrieval", channels_last=True)
class TripletEmbedding(nn.Module):
    """A backbone with a linear layer that gives an embedding of `width` numbers."""

    def __init__(
        self, backbone: Any, width: int = 128, margin: float = 0.2, mining: Literal["all", "hard"] = "all"
    ) -> None:
        super().__init__()
        self.backbone, self.margin, self.mining = backbone, margin, mining
        self.projection = nn.Linear(backbone.out_channels, width)

    def forward(self, images: Tensor, targets: Any = None) -> Tensor | dict[str, Tensor]:
        features = self.backbone(images)
        features = features.mean((2, 3)) if features.ndim == 4 else features
        embeddings = functional.normalize(self.projection(features).float())
        if not self.training:
            return embeddings
        # Every rank computes the loss of the global batch, so its gradients reach each rank's own images.
        embeddings, labels = comm.all_gather(embeddings), comm.all_gather(targets)
        with torch.autocast(embeddings.device.type, enabled=False):
            return {"loss_triplet": triplet_loss(embeddings, labels, self.margin, self.mining)}


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float, mining: str) -> Tensor:
    """Returns the mean of max(0, margin + d(anchor, positive) - d(anchor, negative)), for (N, D) unit embeddings.

    As in Hermans, Beyer and Leibe (2017), `all` averages over the triplets whose loss is not 0, and `hard` over each
    anchor's farthest positive and nearest negative.
    """
    distances = (2 - 2 * embeddings @ embeddings.T).clamp(min=1e-12).sqrt()
    is_negative = labels[:, None] != labels
    is_positive = (~is_negative).fill_diagonal_(False)
    to_positives, to_negatives = distances.where(is_positive, -torch.inf), distances.where(is_negative, torch.inf)
    if mining == "hard":
        losses = (margin + to_positives.amax(1) - to_negatives.amin(1)).relu()
        return losses.sum() / (is_positive.any(1) & is_negative.any(1)).sum().clamp(min=1)
    losses = (margin + to_positives[:, :, None] - to_negatives[:, None]).relu()  # (anchor, positive, negative)
    return losses.sum() / (losses > 0).sum().clamp(min=1)


@DATASETS.register("class_split")
class ClassSplit(Subset[Any]):
    """The images of another dataset's `seen` classes, which are the first `seen_share` of them, or of the `unseen`."""

    def __init__(
        self,
        dataset: Annotated[Any, DATASETS],
        side: Literal["seen", "unseen"] = "seen",
        seen_share: float = 0.5,
        training_classes: Sequence[str] | None = None,
    ) -> None:
        self.classes, names = dataset.classes, training_classes or dataset.classes
        seen = set(names[: round(seen_share * len(names))])
        is_wanted = [(name in seen) == (side == "seen") for name in self.classes]
        labels = [dataset.labels_of(index)[0] for index in range(len(dataset))]
        super().__init__(dataset, [index for index, label in enumerate(labels) if is_wanted[label]])
        if (count := len({labels[index] for index in self.indices})) < 2:
            raise UserError(
                f"Retrieval needs images of two {side} classes, and a seen_share of {seen_share:g} leaves {count}."
            )

    def labels_of(self, index: int) -> list[int]:
        return list(self.dataset.labels_of(self.indices[index]))  # type: ignore[attr-defined]


@EVALUATORS.register("retrieval")
class RetrievalScores:
    """Looks each test image up among all the others, and scores the ranking in percent.

    `recall_at_1` is how often the nearest has the same class. `map_at_r` is the mean average precision over the first
    R, where R others have that class (Musgrave, Belongie and Lim, 2020). An image that is alone in its class is not
    looked up.
    """

    metrics = higher_is_better = ("map_at_r", "recall_at_1")

    def __init__(self) -> None:
        self.embeddings, self.labels = list[Tensor](), list[Tensor]()

    def process(self, embeddings: Tensor, labels: Tensor) -> None:
        self.embeddings.append(embeddings)
        self.labels.append(labels)

    def compute(self) -> dict[str, float | None]:
        embeddings, labels = torch.cat(self.embeddings), torch.cat(self.labels)
        others = labels.bincount()[labels] - 1
        if not len(queries := others.nonzero()[:, 0]):
            return dict.fromkeys(self.metrics)
        places = torch.arange(1, int(others.max()) + 1)
        precision = first = 0.0
        for rows in queries.split(256):  # all pairs at once would not fit
            similarity = (embeddings[rows] @ embeddings.T).scatter(1, rows[:, None], -torch.inf)
            nearest = similarity.topk(len(places)).indices
            is_hit = (labels[nearest] == labels[rows, None]) & (places <= others[rows, None])
            precision += float(((is_hit.cumsum(1) / places * is_hit).sum(1) / others[rows]).sum())
            first += float(is_hit[:, 0].sum())
        return {"map_at_r": 100 * precision / len(queries), "recall_at_1": 100 * first / len(queries)}
