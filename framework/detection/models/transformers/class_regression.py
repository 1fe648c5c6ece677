"""Fits new rows of a DETR-like class head by logistic regression on its frozen queries.

It alternates two steps, each of which lowers the loss that training goes on with: matching the queries to the objects
one to one, and a convex fit to that matching.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou

_ROUNDS = 3
_BACKGROUND_WEIGHT = 0.1  # DETR's, for a query that matches no object
_L1_COST, _GIOU_COST = 5, 2  # DETR's, against 1 for the class's probability
_PENALTY = 10.0  # on the squared weights of standardised features. It keeps them about as large as trained ones
_MOST_QUERIES = 100  # that are kept of an image, besides those nearest to its objects
_NEAREST = 3


@dataclass(frozen=True)
class Queries:
    """One image's inputs to one class layer.

    Attributes:
        features: (Q, D).
        boxes: (Q, 4), the centre and size that each query predicts, as fractions of the image.
        offsets: (Q,), what the model adds to a new class's logit. Under a softmax, it is relative to all other classes.
        objectness: (Q,), how sure the trained model is that the query is any object, or zeros.
    """

    features: Tensor
    boxes: Tensor
    offsets: Tensor
    objectness: Tensor


@dataclass(frozen=True)
class Example:
    """What is kept of one image: Q queries and G objects, on the CPU.

    Attributes:
        counts: (Q,), how many of the image's queries each stands for.
        costs, overlaps: (Q, G), the cost of matching their boxes, and their generalised IoU.
        labels: (G,).
    """

    features: Tensor
    offsets: Tensor
    objectness: Tensor
    counts: Tensor
    costs: Tensor
    overlaps: Tensor
    labels: Tensor


def make_example(queries: Queries, boxes: Tensor, labels: Tensor) -> Example:
    """Keeps the queries nearest to each object, and a random sample of the others. `boxes` are as the queries'."""
    predicted, boxes = queries.boxes.cpu(), boxes.cpu()
    overlaps = generalized_box_iou(*(box_convert(each, "cxcywh", "xyxy") for each in (predicted, boxes))).nan_to_num(-1)
    costs = _L1_COST * torch.cdist(predicted, boxes, p=1) - _GIOU_COST * overlaps
    counts = torch.zeros(len(costs))
    counts[costs.topk(min(_NEAREST, len(costs)), dim=0, largest=False).indices] = 1
    others = (counts == 0).nonzero()[:, 0]
    sampled = others[torch.randperm(len(others))[:_MOST_QUERIES]]
    counts[sampled] = len(others) / max(len(sampled), 1)
    kept = counts > 0
    columns = (queries.features, queries.offsets, queries.objectness, counts, costs, overlaps)
    features, offsets, objectness, counts, costs, overlaps = (each.cpu()[kept] for each in columns)
    return Example(features, offsets, objectness, counts, costs, overlaps, labels.cpu())


def fit_rows(layer: nn.Linear, examples: Sequence[Example], labels: Sequence[int], is_softmax: bool) -> None:
    """Writes the fitted weights and biases of `labels` into the layer, and leaves its other rows."""
    features = torch.cat([each.features for each in examples]).double()
    offsets = torch.cat([each.offsets for each in examples]).double()[:, None]
    mean, spread = features.mean(0), features.var(0, correction=0).mean().sqrt().clamp(min=1e-6)
    features = (features - mean) / spread
    # The last row is the biases, less this prior. Its penalty is slight, and only holds a class that has no example.
    prior = -4.6 - offsets.mean()
    rows = torch.zeros(features.shape[1] + 1, len(labels), dtype=torch.float64, requires_grad=True)

    def compute_logits() -> Tensor:
        logits = features @ rows[:-1] + rows[-1] + prior + offsets
        return functional.pad(logits, (0, 1)) if is_softmax else logits

    def minimise(targets: Tensor, weights: Tensor) -> None:
        solver = torch.optim.LBFGS([rows], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            solver.zero_grad()
            if is_softmax:
                losses = functional.cross_entropy(compute_logits(), targets, reduction="none")
            else:
                losses = functional.binary_cross_entropy_with_logits(compute_logits(), targets, reduction="none").sum(1)
            penalty = _PENALTY * (rows[:-1].square().sum() + 0.01 * rows[-1].square().sum()) / 2
            loss = (losses @ weights + penalty) / len(examples)
            loss.backward()
            return loss

        solver.step(compute_loss)

    scores = torch.cat([each.objectness for each in examples])[:, None].expand(-1, len(labels))
    for _ in range(_ROUNDS):
        by_image = scores.split([len(each.features) for each in examples])
        matched = [_match(each, found, labels, is_softmax) for each, found in zip(examples, by_image, strict=True)]
        minimise(*(torch.cat(column).double() for column in zip(*matched, strict=True)))
        logits = compute_logits().detach().float()
        scores = logits.softmax(1)[:, :-1] if is_softmax else logits.sigmoid()
    weight = (rows[:-1].detach() / spread).T
    layer.weight[list(labels)] = weight.to(layer.weight)
    layer.bias[list(labels)] = (rows[-1].detach() + prior - weight @ mean).to(layer.bias)


def _match(example: Example, scores: Tensor, labels: Sequence[int], is_softmax: bool) -> tuple[Tensor, Tensor]:
    """Returns each query's target for the new classes, and its weight. Objects of known classes take queries too."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and every run imports this module

    is_of_class = (example.labels[:, None] == torch.tensor(labels)).float()  # (G, new classes)
    costs = example.costs - scores @ is_of_class.T - example.objectness[:, None] * (1 - is_of_class.sum(1))
    queries, objects = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
    targets, weights = torch.zeros(len(costs), len(labels)), _BACKGROUND_WEIGHT * example.counts
    targets[queries], weights[queries] = is_of_class[objects], 1
    if is_softmax:
        return torch.cat([targets, 1 - targets.sum(1, keepdim=True)], 1), weights
    # The families with a sigmoid train a score towards its box's overlap.
    targets[queries] *= example.overlaps[queries, objects, None].clamp(min=0.1)
    return targets, weights
