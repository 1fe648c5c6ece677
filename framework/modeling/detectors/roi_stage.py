"""An R-CNN's second stage: from proposed regions to boxes, masks and keypoints."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import roi_heads
from torchvision.ops import MultiScaleRoIAlign, poolers

from framework.modeling.cpu_kernels.roi_align import roi_align_by_embedding_bag
from framework.modeling.detectors.detector import Objects, in_fp32
from framework.structures import map_tensors

Sizes = list[tuple[int, int]]


class Branch(nn.Module):
    """Pools each region from the pyramid level that suits its size, by RoIAlign, and runs a head on the result."""

    def __init__(self, head: nn.Module, pooled_size: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.head = in_fp32(head)
        self.uses_cpu_roi_align = False  # MODEL.CPU_KERNELS sets it
        self.pool = MultiScaleRoIAlign([str(level) for level in range(len(strides))], pooled_size, sampling_ratio=2)
        # Otherwise it infers these from its first batch, which is a different one in a resumed run.
        self.pool.scales = [1 / stride for stride in strides]
        self.pool.map_levels = poolers.LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))

    def forward(self, maps: dict[str, Tensor], regions: list[Tensor], sizes: Sizes) -> Tensor:
        # On a GPU, torchvision's deterministic RoIAlign is Python that it compiles anew for new shapes.
        is_fast_on_cpu = self.training and self.uses_cpu_roi_align
        if is_fast_on_cpu if regions[0].is_cpu else torch.are_deterministic_algorithms_enabled():
            return self.head(roi_align_by_embedding_bag(self.pool, list(maps.values()), regions))
        pooled = self.pool(maps, regions, sizes)
        if not torch.jit.is_tracing():
            return self.head(pooled)
        # A dummy region is added, since an exported GroupNorm or flatten fails on an empty batch.
        outputs = self.head(torch.cat([pooled, pooled.new_zeros(1, *pooled.shape[1:])]))
        return map_tensors(lambda each: each[:-1], outputs)


class RoiStage(roi_heads.RoIHeads):
    """Runs the box, mask and keypoint branches. Labels are 0 to K - 1 outside; inside, 0 is the background."""

    box: Branch
    mask: Branch | None
    keypoint: Branch | None

    def losses(self, maps: dict[str, Tensor], proposals: list[Tensor], sizes: Sizes, targets: list[Objects]) -> Objects:
        """Samples regions from the proposals, matches them to the ground truth, and returns each branch's loss."""
        targets = [target | {"labels": target["labels"] + 1} for target in targets]
        regions, matches, labels, box_targets = self.select_training_samples(proposals, targets)
        class_loss, box_loss = roi_heads.fastrcnn_loss(*self.box(maps, regions, sizes), labels, box_targets)
        losses = {"loss_classifier": class_loss, "loss_box_reg": box_loss}

        def foreground_regions(annotated: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            """Returns the regions that match an `annotated` object, and the indices of those objects."""
            rows = [torch.where(each > 0)[0] for each in labels]
            rows = [kept[has[match[kept]]] for kept, has, match in zip(rows, annotated, matches, strict=True)]
            return [each[kept] for each, kept in zip(regions, rows, strict=True)], [
                match[kept] for match, kept in zip(matches, rows, strict=True)
            ]

        if self.mask is not None:
            masks = [target["masks"] for target in targets]
            boxes, gt_indices = foreground_regions([each.flatten(1).any(1).bool() for each in masks])
            classes = torch.cat(
                [target["labels"][gt_index] for target, gt_index in zip(targets, gt_indices, strict=True)]
            )
            losses["loss_mask"] = _mask_loss(self.mask(maps, boxes, sizes), classes, masks, boxes, gt_indices)
        if self.keypoint is not None:
            points = [target["keypoints"] for target in targets]
            boxes, gt_indices = foreground_regions([(each[..., 2] > 0).any(1) for each in points])
            heat_maps = self.keypoint(maps, boxes, sizes).contiguous()
            losses["loss_keypoint"] = roi_heads.keypointrcnn_loss(heat_maps, boxes, points, gt_indices)
        return losses

    def detections(self, maps: dict[str, Tensor], proposals: list[Tensor], sizes: Sizes) -> list[Objects]:
        """Returns each image's detections. Masks come as `box_masks`, (R, 1, S, S) probabilities that span each box."""
        boxes, scores, labels = self.postprocess_detections(*self.box(maps, proposals, sizes), proposals, sizes)
        found = {"boxes": boxes, "scores": scores, "labels": [each - 1 for each in labels]}
        if self.mask is not None:
            found["box_masks"] = roi_heads.maskrcnn_inference(self.mask(maps, boxes, sizes), labels)
        if self.keypoint is not None:
            heat_maps = self.keypoint(maps, boxes, sizes).contiguous()
            found["keypoints"], found["keypoints_scores"] = roi_heads.keypointrcnn_inference(heat_maps, boxes)
        return [{name: values[place] for name, values in found.items()} for place in range(len(sizes))]


def _mask_loss(
    logits: Tensor, classes: Tensor, masks: list[Tensor], boxes: list[Tensor], gt_indices: list[Tensor]
) -> Tensor:
    """Returns the cross-entropy between each region's logits for its class and its object's mask within the region.

    `logits` is (R, K, S, S), and `classes` (R,). For each image, `masks` is (N, H, W), and `gt_indices` says which of
    those each of its `boxes` is matched to.
    """
    if not len(logits):
        return logits.sum() * 0
    side, mask_targets = logits.shape[-1], []
    for image_masks, regions, gt_index in zip(masks, boxes, gt_indices, strict=True):
        # RoIAlign reads a mask as if pixel i were centred on i. Its centre is at i + 0.5.
        rois = torch.cat([gt_index[:, None].to(regions), regions - 0.5], 1)
        # Calls the operator, whose forward pass is deterministic. With DETERMINISTIC, torchvision's wrapper would
        # take R × S² × H × W samples in Python instead.
        mask_targets.append(
            torch.ops.torchvision.roi_align(image_masks[:, None].to(rois), rois, 1.0, side, side, -1, False)
        )
    own = logits[torch.arange(len(logits), device=logits.device), classes]
    return functional.binary_cross_entropy_with_logits(own, torch.cat(mask_targets)[:, 0])
