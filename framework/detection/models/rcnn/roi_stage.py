"""An R-CNN's second stage: from proposed regions to boxes, masks and keypoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.roi_heads import keypointrcnn_inference, maskrcnn_inference

from framework.detection.models.detector import Maker, in_fp32
from framework.detection.models.parts.box_coders import BoxCoder
from framework.detection.models.parts.box_losses import BoxLoss, total_box_loss
from framework.detection.models.parts.detection_filter import DetectionFilter, without_empty
from framework.detection.models.parts.ground_truth import IGNORED, GroundTruth, Matcher, Objects
from framework.detection.models.parts.samplers import Sampler
from framework.detection.models.rcnn.keypoint_loss import keypoint_loss
from framework.detection.models.rcnn.mask_loss import mask_loss
from framework.detection.models.rcnn.regions import Regions
from framework.detection.models.rcnn.rpn import MIN_SIDE
from framework.detection.ops.boxes import Sizes, clip, is_at_least, take
from framework.registry import ROI_STAGES
from framework.structures import map_tensors

BOX_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_MIN_DETECTION_SIDE = 0.01


class Branch(nn.Module):
    """Pools regions from the pyramid, and runs a head on the result."""

    def __init__(self, head: nn.Module, pool: Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.head, self.pool = in_fp32(head), pool

    def forward(self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor, gradient_scale: float = 1.0) -> Any:
        """Returns the head's outputs. `gradient_scale` weighs what the backward pass hands on to the pyramid."""
        if torch.jit.is_tracing():
            # A dummy region is added, since an exported GroupNorm, sort or flatten fails on an empty batch.
            pooled = self.pool(
                maps, torch.cat([boxes, boxes.new_zeros(1, 4)]), torch.cat([images, images.new_zeros(1)])
            )
            return map_tensors(lambda each: each[:-1], self.head(pooled))
        pooled = self.pool(maps, boxes, images)
        if gradient_scale != 1 and pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient * gradient_scale)
        return self.head(pooled)

    def of_images(self, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Any:
        """Returns the head's outputs for a list of each image's boxes, end to end."""
        images = [torch.zeros_like(each[:, 0], dtype=torch.int64) + image for image, each in enumerate(boxes)]
        return self(maps, torch.cat(list(boxes)), torch.cat(images))


@dataclass(frozen=True)
class RoiParts:
    """What the model gives its RoI stage: the config's parts, or their constructors where a stage may need several.

    `make_mask_branch` and `make_keypoint_branch` are None if the model has no such head.
    """

    make_box_branch: Callable[..., Branch]
    make_mask_branch: Callable[[], Branch] | None
    make_keypoint_branch: Callable[[], Branch] | None
    make_matcher: Maker
    make_coder: Maker
    sampler: Sampler
    box_loss: BoxLoss
    filter: DetectionFilter
    foreground_iou: float
    drops_empty_first: bool


@ROI_STAGES.register("standard")
class RoiStage(nn.Module):
    """One box branch, and then those for masks and keypoints.

    A mask's target is sampled from the object's `pixels`, or rasterised within the region from its `polygons`, as in
    Detectron2. Labels are 0 to K - 1 outside. In the heads' outputs, 0 is the background.
    """

    def __init__(self, parts: RoiParts, mask_targets: Literal["pixels", "polygons"] = "pixels") -> None:
        super().__init__()
        self.box = self.make_box_branch(parts)
        self.mask = parts.make_mask_branch() if parts.make_mask_branch else None
        self.keypoint = parts.make_keypoint_branch() if parts.make_keypoint_branch else None
        self.matcher: Matcher = parts.make_matcher(
            foreground_iou=parts.foreground_iou, background_iou=parts.foreground_iou
        )
        self.coder: BoxCoder = parts.make_coder(weights=BOX_WEIGHTS)
        self.sampler, self.box_loss, self.filter = parts.sampler, parts.box_loss, parts.filter
        self.mask_targets, self.drops_empty_first = mask_targets, parts.drops_empty_first

    def make_box_branch(self, parts: RoiParts) -> Any:
        return parts.make_box_branch()

    def losses(self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes, truth: GroundTruth) -> Objects:
        """Samples regions from the proposals and the objects' own boxes, and returns each branch's losses."""
        boxes = torch.cat([pad_sequence(proposals, batch_first=True), truth.boxes], 1)
        matches = truth.match(self.matcher, boxes).masked_fill(~is_at_least(boxes, MIN_SIDE), IGNORED)
        chosen = self.sampler(matches)
        regions = Regions.from_padded(take(boxes, chosen), take(matches, chosen).masked_fill(chosen < 0, IGNORED))
        losses = self.box_losses(maps, regions, sizes, truth)
        if self.mask is not None:
            losses["loss_mask"] = mask_loss(self.mask, maps, regions, truth, self.mask_targets == "polygons")
        if self.keypoint is not None:
            losses["loss_keypoint"] = keypoint_loss(self.keypoint, maps, regions, truth)
        return losses

    def box_losses(self, maps: list[Tensor], regions: Regions, sizes: Sizes, truth: GroundTruth) -> Objects:
        return self.losses_of_outputs(self.box(maps, regions.boxes, regions.images), self.coder, regions, truth)

    def losses_of_outputs(
        self, outputs: tuple[Tensor, Tensor], coder: BoxCoder, regions: Regions, truth: GroundTruth
    ) -> Objects:
        """Returns the losses of a box head's (R, K + 1) logits, and of its deltas for each class or for all."""
        logits, deltas = outputs[0], outputs[1].unflatten(1, (-1, 4))
        classes, count = (regions.pick(truth.labels) + 1).where(regions.matches >= 0, 0), max(len(logits), 1)
        (rows,) = torch.where(regions.matches >= 0)
        own = deltas[rows, classes[rows].clamp(max=deltas.shape[1] - 1)]
        box_loss = total_box_loss(self.box_loss, coder, own, regions.boxes[rows], regions.pick(truth.boxes)[rows])
        class_loss = functional.cross_entropy(logits, classes, reduction="sum")
        return {"loss_classifier": class_loss / count, "loss_box_reg": box_loss / count}

    def detections(self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes) -> list[Objects]:
        """Returns each image's detections. Masks come as `box_masks`, (R, 1, S, S) probabilities that span each box."""
        scores, boxes = self.scored_boxes(maps, proposals, sizes)
        found = [self._filter(*each) for each in zip(scores, boxes, sizes, strict=True)]
        kept = [each["boxes"] for each in found]
        more = {}
        if self.mask is not None:
            more["box_masks"] = maskrcnn_inference(
                self.mask.of_images(maps, kept), [each["labels"] + 1 for each in found]
            )
        if self.keypoint is not None:
            heat_maps = self.keypoint.of_images(maps, kept).contiguous()
            more["keypoints"], more["keypoints_scores"] = keypointrcnn_inference(heat_maps, kept)
        return [each | {name: values[image] for name, values in more.items()} for image, each in enumerate(found)]

    def scored_boxes(
        self, maps: list[Tensor], proposals: list[Tensor], sizes: Sizes
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns each image's (R, K + 1) probabilities, and its boxes for each class or all: (R, K + 1 or 1, 4)."""
        logits, deltas = self.box.of_images(maps, proposals)
        counts = [each.shape[0] for each in proposals]
        return logits.softmax(1).split(counts), decode_per_class(self.coder, deltas, torch.cat(proposals)).split(counts)

    def _filter(self, scores: Tensor, boxes: Tensor, size: tuple[int, int]) -> Objects:
        classes = scores.shape[1] - 1
        boxes = clip(boxes.expand(-1, classes + 1, -1)[:, 1:].reshape(1, -1, 4), [size])[0]
        scores = scores[:, 1:].flatten()
        kept = self.filter.above_threshold(scores)
        if not self.drops_empty_first:
            return without_empty(self.filter(boxes[kept], scores[kept], kept % classes))
        kept = kept[is_at_least(boxes[kept], _MIN_DETECTION_SIDE)]
        return self.filter(boxes[kept], scores[kept], kept % classes)


def decode_per_class(coder: BoxCoder, deltas: Tensor, regions: Tensor) -> Tensor:
    """Returns the (R, C, 4) boxes for a box head's (R, 4 C) deltas."""
    columns = deltas.shape[1] // 4
    return coder.decode(deltas.reshape(-1, 4), regions[:, None].expand(-1, columns, -1).reshape(-1, 4)).reshape(
        -1, columns, 4
    )
