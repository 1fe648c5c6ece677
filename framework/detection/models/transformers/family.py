"""What `hf_detector` has to know about a family of transformers' detectors, and the layers that families share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .class_regression import Queries

PRIOR_LOGIT = math.log(0.01 / 0.99)  # a new class starts at a score of 0.01

# Runs the network on one image, and returns the queries that each of some class layers got.
Stage = Callable[[Callable[[], Any]], Mapping[nn.Linear, Queries]]


class Counts(NamedTuple):
    """The size of a batch."""

    images: int
    boxes: int


class Fp32Linear(nn.Linear):
    """A linear layer that autocast leaves in fp32. In bf16, a box's centre has only 256 places across the image."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))

    @classmethod
    def replace_last(cls, layers: nn.ModuleList) -> None:
        last: Any = layers[-1]
        layers[-1] = cls(last.in_features, last.out_features)


class Family:
    """Adapts one network, which has been built with random weights for the data's classes.

    The defaults are those of a model with a sigmoid for each class, whose boxes are fractions of the padded image.

    Attributes:
        config_changes: what is set in the checkpoint's config before the network is built.
        resize: the transform that resizes as its processor does, where that is to a fixed size.
        frozen: patterns for the parameters that are not trained.
        has_pixel_mask: the network is told of the padding, and its boxes are fractions of the image without that.
        traces_one_size: a traced graph is right only for the size that it was traced at.
    """

    config_changes: ClassVar[Mapping[str, Any]] = {}
    resize = "resize"
    frozen: Sequence[str] = ()
    is_softmax = has_pixel_mask = traces_one_size = False

    def __init__(self, network: Any, background_rows: int) -> None:
        self.network, self.config = network, network.config

    def class_tensors(self) -> list[str]:
        """Returns the names of the network's tensors that have a row for each class."""
        raise NotImplementedError

    def adapt_state(self, state: dict[str, Tensor], rows: Sequence[int | None]) -> dict[str, Tensor]:
        """Returns a checkpoint's tensors for this network. `rows` has each class's row there, or None if it is new."""
        own = self.network.state_dict()
        return {name: state[name] for name in own} | {
            name: take_rows(state[name], rows, own[name]) for name in self.class_tensors()
        }

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size to which images have to be padded."""
        return height, width

    def weigh_losses(self, outputs: Any) -> dict[str, Tensor]:
        """Returns the terms of `outputs.loss`, under the same names for every batch."""
        raise NotImplementedError

    def normaliser(self, loss: str, batch: Counts) -> float:
        """Returns what a loss's sum over a batch is divided by, in one process."""
        return max(batch.boxes, 1)

    def applied_normaliser(self, loss: str, own: Counts, everyone: Counts, processes: int) -> float:
        """Returns what transformers has divided it by, in one of several processes."""
        return self.normaliser(loss, own)

    def limit_logits(self, logits: Tensor) -> Tensor:
        """Returns the logits that the loss gets."""
        return logits

    def stages(self, labels: Sequence[int]) -> list[Stage]:
        """Returns the steps of fitting the new `labels`. Each is a pass over the images, after the last is fitted."""
        raise NotImplementedError


def take_rows(trained: Tensor, rows: Sequence[int | None], initial: Tensor) -> Tensor:
    """Returns `initial` with the trained values in each of its first rows that has some."""
    result = initial.clone()
    for place, row in enumerate(rows):
        if row is not None:
            result[place] = trained[row]
    return result


def start_at_prior(layers: Sequence[nn.Linear]) -> None:
    """Starts every class at a low score. transformers starts D-FINE's at 1 / (classes + 1): a single class at 0.5."""
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.1 / math.sqrt(layer.in_features))
        nn.init.constant_(layer.bias, PRIOR_LOGIT)


def sum_by_kind(losses: Mapping[str, Tensor], weights: Mapping[str, float]) -> dict[str, Tensor]:
    """Adds each layer's loss, such as `loss_bbox_2`, to that of its kind, and weighs the sums."""
    terms = {kind: [loss for name, loss in losses.items() if name.startswith(kind)] for kind in weights}
    return {kind: weights[kind] * torch.stack(each).sum() for kind, each in terms.items() if each}


def plain_queries(features: Tensor, boxes: Tensor) -> Queries:
    zeros = torch.zeros_like(boxes[:, 0])
    return Queries(features, boxes, zeros, zeros)


def added_to(logits: Tensor, layer: nn.Linear, features: Tensor, label: int) -> Tensor:
    """Returns (Q,): what the model has added to the layer's own output for one class."""
    return logits[:, label] - functional.linear(features, layer.weight, layer.bias)[:, label]


@contextmanager
def recording_inputs(*layers: nn.Module) -> Iterator[dict[nn.Module, Tensor]]:
    """Yields a dict that gets each layer's first input in the block, for a batch's first image."""
    inputs: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(layer, arguments[0][0])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        yield inputs
