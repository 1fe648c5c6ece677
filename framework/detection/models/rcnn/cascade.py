"""Cascade R-CNN's second stage (Cai and Vasconcelos, 2018). It uses only public names, as a project would."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from framework import UserError

from ... import ROI_STAGES, GroundTruth, Regions, RoiParts, RoiStage, clip_boxes


@ROI_STAGES.register("cascade")
class CascadeStage(RoiStage):
    """Box branches in a row, each of which refines the boxes of the one before. Their scores are averaged.

    The first matches at the model's `foreground_iou`, and the others at `later_ious`. The nth weighs its deltas n
    times as much as the first. Further branches, such as the masks', train on the first's regions.
    """

    def __init__(
        self,
        parts: RoiParts,
        later_ious: tuple[float, ...] = (0.6, 0.7),
        mask_targets: Literal["pixels", "polygons"] = "pixels",
    ) -> None:
        if not later_ious or min(later_ious) <= 0:
            raise UserError(f"MODEL.ROI_STAGE.ARGS.later_ious has to be above 0, not {list(later_ious)}.")
        self._count = len(later_ious) + 1
        super().__init__(parts, mask_targets)
        self.later_matchers = [parts.make_matcher(foreground_iou=iou, background_iou=iou) for iou in later_ious]
        self.coders = [
            parts.make_coder(weights=tuple(number * weight for weight in self.box_weights))
            for number in range(1, self._count + 1)
        ]

    def make_box_branch(self, parts: RoiParts) -> nn.ModuleList:
        return nn.ModuleList(parts.make_box_branch(class_agnostic=True) for _ in range(self._count))

    def box_losses(
        self, maps: list[Tensor], regions: Regions, sizes: list[tuple[int, int]], truth: GroundTruth
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for number, (branch, coder) in enumerate(zip(self.box, self.coders, strict=True)):
            logits, deltas = branch(maps, regions.boxes, regions.images, gradient_scale=1 / self._count)
            own = self.losses_of_outputs((logits, deltas), coder, regions, truth)
            losses |= {f"{name}_stage{number}": loss for name, loss in own.items()}
            if number < len(self.later_matchers):
                refined = _likeliest(logits, self.decode(coder, deltas.detach(), regions.boxes))
                boxes = clip_boxes(regions.by_image(refined), sizes)
                regions = Regions.from_padded(boxes, self.match(self.later_matchers[number], boxes, truth), truth)
        return losses

    def scored_boxes(
        self, maps: list[Tensor], proposals: list[Tensor], sizes: list[tuple[int, int]]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        counts, scores = [each.shape[0] for each in proposals], []
        for branch, coder in zip(self.box, self.coders, strict=True):
            logits, deltas = branch.of_images(maps, proposals)
            scores.append(self.scores(logits))
            boxes = self.decode(coder, deltas, torch.cat(proposals))
            refined = _likeliest(logits, boxes).split(counts)
            proposals = [clip_boxes(refined[image][None], [size])[0] for image, size in enumerate(sizes)]
        return (sum(scores[1:], scores[0]) / len(scores)).split(counts), boxes.split(counts)


def _likeliest(logits: Tensor, boxes: Tensor) -> Tensor:
    """Returns each region's one box or, where the head has one for each class, that of its likeliest class."""
    if boxes.shape[1] == 1:
        return boxes[:, 0]
    return boxes[torch.arange(boxes.shape[0], device=boxes.device), logits[:, 1:].argmax(1) + 1]
