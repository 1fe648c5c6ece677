"""SimCLR (Chen and others, 2020): a backbone learns to tell two views of an image from all others, with no labels."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from framework import EVALUATORS, MODELS, TASKS, TRANSFORMS, Supplied, Task, UserError, comm

TRANSFORMS.register("random_grayscale", output_size="same")(v2.RandomGrayscale)


@TASKS.register("contrastive")
class Contrastive(Task):
    """Trains on views and ignores their targets. A test set's labels score the features."""

    evaluators = ("knn",)

    def __init__(self, micro_batch: Annotated[int, Supplied("SOLVER.MICRO_BATCH")]) -> None:
        if micro_batch:
            raise UserError(
                "SimCLR's negatives are the whole batch, so it cannot accumulate. Set SOLVER.MICRO_BATCH 0."
            )

    def relabel(self, target: int, label_map: Tensor) -> int:
        return int(label_map[target])


@MODELS.register("simclr", task="contrastive", channels_last=True)
class SimClr(nn.Module):
    """A backbone with a projection head. In evaluation it returns the backbone's (N, C) features."""

    def __init__(self, backbone: Any, width: int = 128, temperature: float = 0.2) -> None:
        super().__init__()
        channels, self.backbone, self.temperature = backbone.out_channels, backbone, temperature
        self.projection = nn.Sequential(nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, width))

    def forward(self, images: Any, targets: Any = None) -> Tensor | dict[str, Tensor]:
        if self.training and not (isinstance(images, tuple) and len(images) == 2):
            raise UserError("SimCLR trains on two views of an image. Add `views` to INPUT.TRAIN_TRANSFORMS.")
        features = self.backbone(torch.cat(images) if self.training else images)
        features = features.mean((2, 3)) if features.ndim == 4 else features
        if not self.training:
            return features
        own = functional.normalize(self.projection(features).float()).chunk(2)
        # Every rank computes the loss of the global batch, so its gradients reach each rank's own images.
        rows = comm.all_gather(torch.stack(own, 1)).flatten(0, 1)
        with torch.autocast(rows.device.type, enabled=False):
            logits = (rows @ rows.T / self.temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(rows), device=rows.device) ^ 1
        return {"loss_contrastive": functional.cross_entropy(logits, partners)}


@EVALUATORS.register("knn")
class NearestNeighbours:
    """The share of test images, in percent, whose `k` nearest other test images vote for the right class."""

    metrics = higher_is_better = ("knn_top1",)

    def __init__(self, k: int = 20) -> None:
        self.k, self.features, self.labels = k, list[Tensor](), list[Tensor]()

    def process(self, features: Tensor, labels: Any) -> None:
        if not isinstance(labels, Tensor):
            raise UserError("The k-NN score needs a test set with labels. Without one, set DATASETS.TEST [].")
        self.features.append(functional.normalize(features))
        self.labels.append(labels)

    def compute(self) -> dict[str, float]:
        features, labels, right = torch.cat(self.features), torch.cat(self.labels), 0
        for rows in torch.arange(len(labels)).split(256):  # all pairs at once would not fit
            similarity = (features[rows] @ features.T).scatter(1, rows[:, None], -torch.inf)
            nearest = similarity.topk(max(1, min(self.k, len(labels) - 1))).indices
            right += int((labels[nearest].mode().values == labels[rows]).sum())
        return {"knn_top1": 100 * right / len(labels)}
