"""Cascade R-CNN's second stage (Cai and Vasconcelos, 2018)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from framework.detection.models.parts.ground_truth import IGNORED, GroundTruth, Objects
from framework.detection.models.parts.sizes import check_size
from framework.detection.models.rcnn.regions import Regions
from framework.detection.models.rcnn.roi_stage import BOX_WEIGHTS, RoiParts, RoiStage, decode_per_class
from framework.detection.models.rcnn.rpn import MIN_SIDE
from framework.detection.ops.boxes import Sizes, clip, is_at_least
from framework.registry import ROI_STAGES


@ROI_STAGES.register("cascade", check_arg=check_size)
class CascadeStage(RoiStage):
    """Box branches in a row, each of which refines the boxes of the one before. Their scores are averaged.

    The first matches at the model's `foreground_iou`, and the others at `later_ious`. The nth weighs its deltas n
    times as much as the first. Masks and keypoints train on the first's regions.
    """

    def __init__(
        self,
        parts: RoiParts,
        later_ious: tuple[float, ...] = (0.6, 0.7),
        mask_targets: Literal["pixels", "polygons"] = "pixels",
    ) -> None:
        self._count = len(later_ious) + 1
        super().__init__(parts, mask_targets)
        self.later_matchers = [parts.make_matcher(foreground_iou=iou, background_iou=iou) for iou in later_ious]
        self.coders = [
            parts.make_coder(weights=tuple(number * weight for weight in BOX_WEIGHTS))
            for number in range(1, self._count + 1)
        ]

    def make_box_branch(self, parts: RoiParts) -> nn.ModuleList:
        return nn.ModuleList(parts.make_box_branch(class_agnostic=True) for _ in range(self._count))

    def box_losses(self, maps: list[Tensor], regions: Regions, sizes: Sizes, truth: GroundTruth) -> Objects:
        losses: Objects = {}
        for number, (branch, coder) in enumerate(zip(self.box, self.coders, strict=True)):
            logits, deltas = branch(maps, regions.boxes, regions.images, gradient_scale=1 / self._count)
            own = self.losses_of_outputs((logits, deltas), coder, regions, truth)
            losses |= {f"{name}_stage{number}": loss for name, loss in own.items()}
            if number < len(self.later_matchers):
                refined = _likeliest(logits, decode_per_class(coder, deltas.detach(), regions.boxes))
                boxes = clip(_by_image(refined, regions.images, len(sizes)), sizes)
                matches = truth.match(self.later_matchers[number], boxes)
                regions = Regions.from_padded(boxes, matches.masked_fill(~is_at_least(boxes, MIN_SIDE), IGNORED))
        return losses

    def scored_boxes(
        self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        counts, scores = [each.shape[0] for each in proposals], []
        for branch, coder in zip(self.box, self.coders, strict=True):
            logits, deltas = branch.of_images(maps, proposals)
            scores.append(logits.softmax(1))
            boxes = decode_per_class(coder, deltas, torch.cat(proposals))
            refined = _likeliest(logits, boxes).split(counts)
            proposals = [clip(refined[image][None], [size])[0] for image, size in enumerate(sizes)]
        return (sum(scores[1:], scores[0]) / len(scores)).split(counts), boxes.split(counts)


def _likeliest(logits: Tensor, boxes: Tensor) -> Tensor:
    """Returns each region's one box or, where the head has one for each class, that of its likeliest class."""
    if boxes.shape[1] == 1:
        return boxes[:, 0]
    return boxes[torch.arange(boxes.shape[0], device=boxes.device), logits[:, 1:].argmax(1) + 1]


def _by_image(boxes: Tensor, images: Tensor, count: int) -> Tensor:
    """Returns (R, 4) boxes, which are in the order of their `images`, as (N, S, 4) with zeros as padding."""
    counts = (images[:, None] == torch.arange(count, device=images.device)).sum(0)
    return nn.utils.rnn.pad_sequence(list(boxes.split(counts.tolist())), batch_first=True)
