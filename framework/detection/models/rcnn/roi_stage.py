"""An R-CNN's second stage: from proposed regions to boxes, and to what its further branches add."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework import UserError

from ...keys import ROI_STAGES
from ...ops.boxes import Sizes, clip_boxes, is_at_least, take
from ..detector import Maker
from ..parts.box_coders import BoxCoder, num_deltas
from ..parts.box_losses import BoxLoss, box_loss_rows
from ..parts.call_parameters import asks_for
from ..parts.class_losses import ClassLoss, one_hot
from ..parts.detection_filter import DetectionFilter, without_empty
from ..parts.ground_truth import IGNORED, GroundTruth, Matcher, Objects
from ..parts.samplers import RandomSampler, Sampler
from ..parts.weighing import Rows
from .branches import BoxBranch, RoiBranch, image_numbers
from .keypoint_branch import KeypointBranch
from .mask_branch import MaskBranch
from .regions import Regions
from .rpn import MIN_SIDE

_MIN_DETECTION_SIDE = 0.01
_ON_FOREGROUND = RoiBranch.trains_on, MaskBranch.trains_on, KeypointBranch.trains_on


@dataclass(frozen=True)
class RoiParts:
    """What the model gives its RoI stage: the config's parts, or their constructors where a stage may need several."""

    make_box_branch: Callable[..., BoxBranch]
    make_branches: Callable[..., list[RoiBranch]]
    make_matcher: Maker
    make_coder: Maker
    sampler: Sampler
    class_loss: ClassLoss
    box_loss: BoxLoss
    filter: DetectionFilter
    foreground_iou: float
    drops_empty_first: bool


@ROI_STAGES.register("standard")
class RoiStage(nn.Module):
    """One box branch, and then the further branches, such as those for masks and keypoints.

    A mask's target is sampled from the object's `pixels`, or rasterised within the region from its `polygons`, as in
    Detectron2. Labels are 0 to K - 1 outside. In the heads' outputs, 0 is the background.
    """

    box_weights = (10.0, 10.0, 5.0, 5.0)

    def __init__(self, parts: RoiParts, mask_targets: Literal["pixels", "polygons"] = "pixels") -> None:
        super().__init__()
        self.box = self.make_box_branch(parts)
        self.mask: RoiBranch | None = None
        self.keypoint: RoiBranch | None = None
        further = []
        for branch in parts.make_branches(mask_targets=mask_targets):
            # A subclass takes the place of the built-in branch, and so loads its weights.
            if isinstance(branch, MaskBranch):
                self.mask = branch
            elif isinstance(branch, KeypointBranch):
                self.keypoint = branch
            else:
                further.append(branch)
        self.branches = nn.ModuleList(further)
        self.matcher: Matcher = parts.make_matcher(
            foreground_iou=parts.foreground_iou, background_iou=parts.foreground_iou
        )
        if asks_for(self.matcher, "context"):
            raise UserError("MODEL.ROI_MATCHER cannot take a `context`: its `boxes` are the predictions themselves.")
        self.coder: BoxCoder = parts.make_coder(weights=self.box_weights)
        self.sampler, self.box_loss, self.filter = parts.sampler, parts.box_loss, parts.filter
        self.class_loss, self.drops_empty_first = parts.class_loss, parts.drops_empty_first

    def make_box_branch(self, parts: RoiParts) -> Any:
        """Returns what becomes `self.box`."""
        return parts.make_box_branch()

    def losses(self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes, truth: GroundTruth) -> Objects:
        """Samples regions from the proposals and the objects' own boxes, and returns each branch's losses."""
        boxes = torch.cat([pad_sequence(proposals, batch_first=True), truth.boxes], 1)
        matches = self.match(self.matcher, boxes, truth)
        chosen = self.sampler(matches)
        matches = take(matches, chosen).masked_fill(chosen < 0, IGNORED)
        regions = Regions.from_padded(take(boxes, chosen), matches, truth)
        losses = self.box_losses(maps, regions, sizes, truth)
        for branch in self._further_branches():
            own = branch(maps, self._regions_for(branch, regions))
            if taken := own.keys() & losses.keys():
                raise UserError(f"Two RoI branches return a loss named {min(taken)!r}. Rename one of them.")
            losses |= own
        return losses

    def match(self, matcher: Matcher, boxes: Tensor, truth: GroundTruth) -> Tensor:
        """Returns the (N, S) matches of (N, S, 4) boxes. Those that are empty, as padding is, are IGNORED."""
        return truth.match(matcher, boxes).masked_fill(~is_at_least(boxes, MIN_SIDE), IGNORED)

    def box_losses(self, maps: list[Tensor], regions: Regions, sizes: Sizes, truth: GroundTruth) -> Objects:
        """Returns the box branch's losses for the sampled regions."""
        return self.losses_of_outputs(self.box(maps, regions.boxes, regions.images), self.coder, regions, truth)

    def losses_of_outputs(
        self, outputs: tuple[Tensor, Tensor], coder: BoxCoder, regions: Regions, truth: GroundTruth
    ) -> Objects:
        """Returns the losses of a box head's (R, K + 1) logits, and of its deltas for each class or for all."""
        logits, deltas = outputs[0], outputs[1].unflatten(1, (-1, num_deltas(coder)))
        # BACKGROUND becomes column 0, and IGNORED no column.
        columns = regions.pick(truth.labels).where(regions.is_foreground, regions.matches) + 1
        rows = Rows(regions.is_foreground, truth.is_static)
        own = deltas[torch.arange(len(deltas), device=deltas.device), columns.clamp(0, deltas.shape[1] - 1)]
        references = rows.of(regions.boxes)
        objects = rows.fill(rows.of(regions.pick(truth.boxes)), references)
        box_loss = box_loss_rows(self.box_loss, coder, rows.of(own), references, objects)
        is_real = regions.is_real
        class_loss, count = self.class_loss(logits, one_hot(columns, logits), is_real), is_real.sum().clamp(min=1)
        return {"loss_classifier": class_loss / count, "loss_box_reg": rows.sum(box_loss, "A box loss") / count}

    def detections(self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes) -> list[Objects]:
        """Returns each image's detections. Masks come as `box_masks`, (R, 1, S, S) probabilities that span each box."""
        scores, boxes = self.scored_boxes(maps, proposals, sizes)
        found = [self._filter(*each) for each in zip(scores, boxes, sizes, strict=True)]
        if branches := self._further_branches():
            joined = {name: torch.cat([each[name] for each in found]) for name in found[0]}
            joined["images"] = image_numbers([each["boxes"] for each in found])
            counts = [each["boxes"].shape[0] for each in found]
            for name, values in (field for branch in branches for field in branch(maps, joined).items()):
                for each, own in zip(found, values.split(counts), strict=True):
                    each[name] = own
        return found

    def scored_boxes(
        self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns each image's (R, K + 1) probabilities, and its boxes for each class or all: (R, K + 1 or 1, 4)."""
        logits, deltas = self.box.of_images(maps, proposals)
        counts = [each.shape[0] for each in proposals]
        return self.scores(logits).split(counts), self.decode(self.coder, deltas, torch.cat(proposals)).split(counts)

    def scores(self, logits: Tensor) -> Tensor:
        """Returns the probabilities for a box head's (R, K + 1) logits, as the classification loss means them."""
        return self.class_loss.scores(logits, lambda each: each.softmax(1))

    def decode(self, coder: BoxCoder, deltas: Tensor, references: Tensor) -> Tensor:
        """Returns the (R, C, 4) boxes for a box head's (R, 4 C) deltas from (R, 4) `references`."""
        width = num_deltas(coder)
        columns = deltas.shape[1] // width
        repeated = references[:, None].expand(-1, columns, -1).reshape(-1, 4)
        return coder.decode(deltas.reshape(-1, width), repeated).reshape(-1, columns, 4)

    def _regions_for(self, branch: Any, regions: Regions) -> Regions:
        """Returns the regions for a further branch. With static shapes, it leaves out rows that are never its own."""
        if regions.truth.is_static and type(self.sampler) is RandomSampler and type(branch).trains_on in _ON_FOREGROUND:
            return regions.first_of_each_image(self.sampler.most_foreground)
        return regions

    def _further_branches(self) -> list[nn.Module]:
        return [branch for branch in (self.mask, self.keypoint, *self.branches) if branch is not None]

    def _filter(self, scores: Tensor, boxes: Tensor, size: tuple[int, int]) -> Objects:
        classes = scores.shape[1] - 1
        boxes = clip_boxes(boxes.expand(-1, classes + 1, -1)[:, 1:].reshape(1, -1, 4), [size])[0]
        scores = scores[:, 1:].flatten()
        kept = self.filter.above_threshold(scores)
        if not self.drops_empty_first:
            return without_empty(self.filter(boxes[kept], scores[kept], kept % classes))
        kept = kept[is_at_least(boxes[kept], _MIN_DETECTION_SIDE)]
        return self.filter(boxes[kept], scores[kept], kept % classes)
