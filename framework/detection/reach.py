"""Counts the objects that a detector's input size, matcher or queries leave out, and says what to change."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .data.padding import PaddedSides
from .data.targets import Sample, size_of
from .models.detector import BACKBONE_STRIDE, Detector
from .models.one_stage.fcos import Fcos
from .models.one_stage.retinanet import RetinaNet
from .models.parts.call_parameters import asks_for
from .models.parts.ground_truth import MatchContext, Objects
from .models.parts.matchers import every_object_setting

_LEAST_SIZE, _LEAST_SIDE = 8, 2  # in the input's pixels: the root of a box's area, and its shorter side
_GRAVE_SHARE = 0.05  # of all objects
_FEWEST_OF_CLASS = 5  # objects, for a class to be named
_MOST_PAIRS = 2**28  # of an anchor and an object, after which no more samples are matched


def describe_unreachable(
    model: nn.Module, samples: Iterable[Sample], classes: Sequence[str], padded_size: PaddedSides, enlarge: str
) -> dict[str, bool]:
    """Returns a message for each cause that leaves objects out, with whether it calls for a warning.

    `enlarge` says how to make the objects larger in the model's input.
    """
    matching, queries = _Matching.of(model, len(classes)), _count_queries(model)
    columns: list[tuple[Tensor, ...]] = []
    for image, target in samples:
        if not (count := len(target["boxes"])):
            continue
        is_unmatched = torch.zeros(count, dtype=torch.bool)
        if matching:
            is_unmatched = matching.find_unmatched(target, padded_size([size_of(image)]))
        is_surplus = torch.arange(count) >= (queries or count)
        columns.append((target["labels"], target["boxes"][:, 2:] - target["boxes"][:, :2], is_unmatched, is_surplus))
        if matching and matching.pairs > _MOST_PAIRS:
            break
    if not columns:
        return {}
    labels, sides, is_unmatched, is_surplus = map(torch.cat, zip(*columns, strict=True))
    is_small = (sides.prod(1) < _LEAST_SIZE**2) | (sides.amin(1) < _LEAST_SIDE)
    findings: dict[str, bool] = {}

    def report(is_lost: Tensor, problem: str, advice: str, by_class: bool = True) -> None:
        worst = _describe_worst_class(is_lost, labels, classes) if by_class else ""
        lost, total = int(is_lost.sum()), len(is_lost)
        text = f"{lost:,} of {total:,} objects {problem}.{worst} {advice}"
        findings[text] = bool(worst) or lost >= _GRAVE_SHARE * total

    if is_small.any():
        short, long = (max(round(side), 1) for side in sides[is_small].sort(1).values.median(0).values.tolist())
        problem = f"are too small to detect reliably once the images are resized, typically {short} x {long} px"
        report(is_small, problem, f"To shrink them less, {enlarge}.")
    if matching and is_unmatched.any():
        problem = "get no anchor from the matcher, so they are not trained as targets"
        report(is_unmatched, problem, matching.advise(enlarge))
    if is_surplus.any():
        problem = f"cannot be targets, since the model has {queries:,} queries and their images have more objects"
        advice = "Choose a model with no such limit, such as the recipe fcos_r18_small, or train on tiles."
        report(is_surplus, problem, advice, by_class=False)
    return findings


class _Matching:
    """Runs the anchors and the matcher of a detector's dense stage, without its network.

    It has copies of them, since a plugin's may keep state. A matcher that asks for predictions gets each anchor as its
    own box, with a score of 0.5.
    """

    def __init__(self, model: Detector, stage: Any, num_classes: int) -> None:
        self._model, self._is_rpn, self._num_classes = model, stage is not model, num_classes
        self._anchors, self._matcher = copy.deepcopy((stage.anchors, stage.matcher))
        self.pairs = 0

    @classmethod
    def of(cls, model: nn.Module, num_classes: int) -> "_Matching | None":
        """Returns None unless the model, or a detector inside it, has `anchors` and a `matcher`, itself or in `rpn`."""
        for detector in (each for each in model.modules() if isinstance(each, Detector)):
            stage = getattr(detector, "rpn", detector)
            if hasattr(stage, "anchors") and hasattr(stage, "matcher"):
                return cls(detector, stage, num_classes)
        return None

    def find_unmatched(self, target: Objects, size: tuple[int, int]) -> Tensor:
        """Returns (G,): which of an image's objects no anchor is matched to. `size` is its padded height and width."""

        def blank(channels: int, stride: int) -> Tensor:
            sides = (math.ceil((side + -side % BACKBONE_STRIDE) / stride) for side in size)
            return torch.zeros(()).expand(1, channels, *sides)

        levels = self._anchors(blank(3, 1), [blank(self._model.channels, stride) for stride in self._model.strides])
        anchors, truth, context = torch.cat(levels), self._model.ground_truth([target]), None
        if asks_for(self._matcher, "context"):
            scores = torch.tensor(0.5).expand(1, len(anchors), 1 if self._is_rpn else self._num_classes)
            labels = torch.zeros_like(truth.labels) if self._is_rpn else truth.labels
            context = MatchContext(anchors[None], scores, labels, truth.is_real)
        matches = truth.assign(self._matcher, anchors, [len(each) for each in levels], context).matches
        self.pairs += len(anchors) * len(target["boxes"])
        return matches[matches >= 0].bincount(minlength=len(target["boxes"])) == 0

    def advise(self, enlarge: str) -> str:
        """Returns the sentence that says how to get such objects matched."""
        setting = every_object_setting(self._matcher)
        if setting is not False:
            other = "choose another matcher, " if setting is None else ""
            return f"To mend that, {other}add a finer level to MODEL.ARGS.strides, or {enlarge}."
        if isinstance(self._model, Fcos):
            return "In a new run, set MODEL.FCOS_MATCHER.ARGS.every_object true and MODEL.FCOS_HEAD.ARGS.signed true."
        part = "RPN" if self._is_rpn else "RETINANET" if isinstance(self._model, RetinaNet) else ""
        key = f"MODEL.{part}_MATCHER.ARGS.every_object" if part else "the matcher's argument `every_object` to"
        return f"In a new run, set {key} true."


def _count_queries(model: nn.Module) -> int | None:
    """Returns the `num_queries` of the first layer that has one, itself or in its `config` as in transformers."""
    counts = (getattr(each, "num_queries", None) for own in model.modules() for each in (own, vars(own).get("config")))
    return next((count for count in counts if isinstance(count, int)), None)


def _describe_worst_class(is_lost: Tensor, labels: Tensor, classes: Sequence[str]) -> str:
    """Returns a sentence on a class that loses most of its objects while the others do not, or else nothing."""
    totals = labels.bincount()
    lost = labels[is_lost].bincount(minlength=len(totals))
    shares = (lost / totals).where(lost >= _FEWEST_OF_CLASS, 0)
    worst = int(shares.argmax())
    if shares[worst] <= 0.5 or is_lost.float().mean() > 0.5:
        return ""
    return f" They include {int(lost[worst]):,} of the {int(totals[worst]):,} of the class {classes[worst]!r}."
