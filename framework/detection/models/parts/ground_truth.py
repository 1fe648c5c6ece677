"""A batch's objects as padded tensors, so that all its images are matched at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from framework import UserError, suggest

from ...ops.boxes import take, to_device
from .weighing import Rows

Objects = dict[str, Tensor]

BACKGROUND, IGNORED = -1, -2  # what a box is matched to, if not to an object

# The most pairs of a box and an object that are compared at once. A CPU gains nothing from more than its cache holds.
_PAIRS_ON_CPU, _PAIRS = 2**19, 2**26


class Assignment(NamedTuple):
    """What a matcher returns where its foreground anchors do not all count alike. Each tensor is (N, A).

    Attributes:
        matches: the index of each anchor's object, BACKGROUND or IGNORED.
        scores: the score, from 0 to 1, that a foreground anchor is to predict for its object's class. None means 1.
        weights: the weight of a foreground anchor's box losses. All losses are divided by their sum. None means 1.
    """

    matches: Tensor
    scores: Tensor | None = None
    weights: Tensor | None = None


class MatchContext(NamedTuple):
    """What a matcher gets if its call has the parameter `context`. Nothing in it takes a gradient.

    Attributes:
        predicted_boxes: (N, A, 4), the box that the model now predicts from each anchor.
        predicted_scores: (N, A, K), its scores from 0 to 1. In an RPN, K is 1.
        labels: (N, G), each object's column in those scores.
        is_real: (N, G), false for the rows of `objects` that are padding.
    """

    predicted_boxes: Tensor
    predicted_scores: Tensor
    labels: Tensor
    is_real: Tensor


Matcher = Callable[..., Tensor | Assignment]


class GroundTruth:
    """Holds a batch's objects, padded with zeros to G rows an image. G is at least 1.

    Attributes:
        targets: each image's target, as the model was given it.
        boxes: (N, G, 4), or as wide as the targets' boxes are.
        labels: (N, G), from 0 to K - 1.
        is_static: the loader has padded the targets, for MODEL.STATIC_SHAPES. No shape may then depend on a value.
    """

    def __init__(self, targets: Sequence[Objects]) -> None:
        self.targets, self.counts = targets, [len(target["boxes"]) for target in targets]
        is_padded = all("unpadded_size" in target for target in targets)
        self.is_static = is_padded and min(self.counts) == max(self.counts)
        self.boxes, self.labels = self.padded("boxes"), self.padded("labels")

    @property
    def is_real(self) -> Tensor:
        """(N, G), false for the rows that are padding."""
        if self.is_static:
            return ~self.padded("is_padding")
        rows = torch.arange(self.boxes.shape[1], device=self.boxes.device)
        return rows < to_device(self.counts, rows)[:, None]

    @property
    def sizes(self) -> Tensor:
        """(N, 2), each image's height and width without its padding. Only static shapes have it."""
        return torch.stack([target["unpadded_size"] for target in self.targets])

    def padded(self, field: str) -> Tensor:
        """Returns (N, G, ...): a field of the targets that has a row for each object."""
        if lacking := [target for target in self.targets if field not in target]:
            raise UserError(f"The model needs `{field}` in each target, but one lacks it. {suggest(field, lacking[0])}")
        values = [torch.as_tensor(target[field], device=target["boxes"].device) for target in self.targets]
        if [len(each) if each.ndim else None for each in values] != self.counts:
            raise UserError(
                f"A target's `{field}` does not have a row for each of its boxes. Name it in the dataset's "
                "`per_object_fields`, so that it follows them through the transforms."
            )
        if self.is_static:
            return torch.stack(values)
        # An image with no objects may not know the shape and the type that the others' rows have.
        like = max(values, key=len)
        rows = [each if len(each) else like[:0] for each in values]
        return pad_sequence([like.new_zeros(1, *like.shape[1:]), *rows], batch_first=True)[1:]

    def match(
        self, matcher: Matcher, boxes: Tensor, level_sizes: list[int] | None = None, context: MatchContext | None = None
    ) -> Tensor:
        """Returns (N, A): for (N, A, 4) boxes or (A, 4) anchors, the index of an object, BACKGROUND or IGNORED."""
        matches, scores, weights = self.assign(matcher, boxes, level_sizes, context)
        if scores is not None or weights is not None:
            raise UserError("Only a one-stage detector's own losses use the `scores` and `weights` of an Assignment.")
        return matches

    def assign(
        self, matcher: Matcher, boxes: Tensor, level_sizes: list[int] | None = None, context: MatchContext | None = None
    ) -> Assignment:
        """Works as `match` does, and keeps the matcher's scores and weights. `context` is for a matcher that asks."""
        boxes, found = boxes.expand(len(self.counts), -1, -1), []
        pairs = _PAIRS_ON_CPU if boxes.is_cpu and not torch.compiler.is_compiling() else _PAIRS
        # Not as a decorator, which torch.compile cannot follow on an object that the graph has made.
        with torch.no_grad(), torch.autocast(boxes.device.type, enabled=False):
            for rows, most in self._groups(pairs // max(boxes.shape[1], 1)):
                more = {"context": _part_of(context, rows, most)} if context else {}
                own = matcher(boxes[rows], self.boxes[rows, :most], level_sizes or [boxes.shape[1]], **more)
                found.append(own if isinstance(own, Assignment) else Assignment(own))
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*found, strict=True)]
        matches, scores, weights = joined
        shape = tuple(boxes.shape[:2])
        if matches.shape != shape or matches.dtype != torch.int64:
            raise UserError(f"A matcher returns int64 {shape}, not {matches.dtype} {tuple(matches.shape)}.")
        if wrong := [tuple(each.shape) for each in (scores, weights) if each is not None and each.shape != shape]:
            raise UserError(f"The scores and weights of an Assignment have the shape {shape}, not {wrong[0]}.")
        counts = self.is_real.sum(1) if self.is_static else to_device(self.counts, matches)
        is_padding = matches >= counts[:, None]
        return Assignment(matches.masked_fill(is_padding, BACKGROUND), scores, weights)

    def labels_of(self, matches: Tensor) -> Tensor:
        """Returns the label of each box's object, for (N, A) `matches`, and keeps BACKGROUND and IGNORED."""
        return take(self.labels, matches.clamp(min=0)).where(matches >= 0, matches)

    def foreground(self, matches: Tensor, anchors: Tensor) -> tuple[Rows, Tensor, Tensor]:
        """Returns the foreground rows of (N, A) `matches`, and their anchors and objects' boxes, each (R, ...).

        With static shapes all rows stay. One with no object gets its anchor as that, so that its losses are finite.
        """
        rows, images = Rows(matches >= 0, self.is_static), torch.arange(len(matches), device=matches.device)
        anchors = rows.of(anchors.expand(len(matches), -1, -1))
        objects = self.boxes[rows.of(images[:, None].expand_as(matches)), rows.of(matches).clamp(min=0)]
        return rows, anchors, rows.fill(objects, functional.pad(anchors, (0, objects.shape[1] - anchors.shape[1])))

    def _groups(self, limit: int) -> Iterator[tuple[slice, int]]:
        """Yields runs of images whose padded objects number at most `limit`, each with its padded count."""
        start, most = 0, 1
        for image, count in enumerate(self.counts):
            if image > start and (image - start + 1) * max(most, count) > limit:
                yield slice(start, image), most
                start, most = image, 1
            most = max(most, count)
        yield slice(start, None), most


def _part_of(context: MatchContext, images: slice, objects: int) -> MatchContext:
    boxes, scores, labels, is_real = (each[images] for each in context)
    return MatchContext(boxes, scores, labels[:, :objects], is_real[:, :objects])
