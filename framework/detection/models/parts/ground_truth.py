"""A batch's objects as padded tensors, so that all its images are matched at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework import UserError, suggest

from ...ops.boxes import take, to_device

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
    """

    def __init__(self, targets: Sequence[Objects]) -> None:
        self.targets, self.counts = targets, [len(target["boxes"]) for target in targets]
        self.boxes, self.labels = self.padded("boxes"), self.padded("labels")

    @cached_property
    def is_real(self) -> Tensor:
        """(N, G), false for the rows that are padding."""
        rows = torch.arange(self.boxes.shape[1], device=self.boxes.device)
        return rows < to_device(self.counts, rows)[:, None]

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

    @torch.no_grad()
    def assign(
        self, matcher: Matcher, boxes: Tensor, level_sizes: list[int] | None = None, context: MatchContext | None = None
    ) -> Assignment:
        """Works as `match` does, and keeps the matcher's scores and weights. `context` is for a matcher that asks."""
        boxes, found = boxes.expand(len(self.counts), -1, -1), []
        with torch.autocast(boxes.device.type, enabled=False):
            for rows, most in self._groups((_PAIRS_ON_CPU if boxes.is_cpu else _PAIRS) // max(boxes.shape[1], 1)):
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
        is_padding = matches >= to_device(self.counts, matches)[:, None]
        return Assignment(matches.masked_fill(is_padding, BACKGROUND), scores, weights)

    def labels_of(self, matches: Tensor) -> Tensor:
        """Returns the label of each box's object, for (N, A) `matches`, and keeps BACKGROUND and IGNORED."""
        return take(self.labels, matches.clamp(min=0)).where(matches >= 0, matches)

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
