"""Mask R-CNN's branch, and the two ways to make its targets."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.roi_heads import maskrcnn_inference

from framework import UserError, host_copy, rle

from ...keys import ROI_BRANCHES
from ...ops.boxes import to_device
from ..detector import in_fp32
from ..parts.ground_truth import Objects
from .branches import RoiBranch
from .regions import Regions

_MIN_SIDE = 0.1  # in pixels. Detectron2 stretches no region by more than this one


@ROI_BRANCHES.register("mask")
class MaskBranch(RoiBranch):
    """Predicts a mask within each box by MODEL.ROI_MASK_HEAD. MODEL.MASK_ON adds this branch."""

    def __init__(
        self,
        make_mask_head: Callable[..., nn.Module] | None = None,
        mask_pooled_size: int = 14,
        mask_targets: Literal["pixels", "polygons"] = "pixels",
    ) -> None:
        super().__init__()
        if make_mask_head is None:
            raise UserError("MODEL.ROI_BRANCHES has a mask branch, which needs MODEL.MASK_ON true.")
        self.pooled_size, self.from_polygons = mask_pooled_size, mask_targets == "polygons"
        self.head: Any = in_fp32(make_mask_head(pooled_size=mask_pooled_size))

    def trains_on(self, regions: Regions) -> Tensor:
        drawn = [target["masks"].flatten(1).any(1).bool() for target in regions.truth.targets]
        has_mask = pad_sequence([drawn[0].new_zeros(1), *drawn], batch_first=True)[1:]
        return regions.is_foreground & regions.pick(has_mask)

    def losses(self, features: Tensor, regions: Regions) -> Objects:
        """Returns the mean cross-entropy between each region's logits for its class, and its object's mask in it."""
        targets = regions.truth.targets
        polygons = [target.get("polygons") if self.from_polygons else None for target in targets]
        # One wait for all of them, and then the head, so that a GPU has work while the host rasterises.
        boxes, images, matches, polygons = host_copy((regions.boxes, regions.images, regions.matches, polygons))
        logits = self._own_logits(features, regions.pick(regions.truth.labels) + 1)
        if not len(logits):
            return {"loss_mask": logits.sum() * 0}
        side, wanted = logits.shape[-1], []
        counts = images.bincount(minlength=len(targets)).tolist()
        for image, (end, count) in enumerate(zip(np.cumsum(counts).tolist(), counts, strict=True)):
            if not count:
                continue
            rows = slice(end - count, end)
            points = None if polygons[image] is None else polygons[image][matches[rows]].numpy()
            if points is not None and points[..., 2].any(1).all():
                wanted.append(to_device(_rasterise(points, boxes[rows].numpy(), side), logits))
            else:
                shares = _sample(targets[image]["masks"], regions.matches[rows], regions.boxes[rows], side)
                wanted.append((shares >= 0.5).to(shares.dtype) if self.from_polygons else shares)
        return {"loss_mask": functional.binary_cross_entropy_with_logits(logits, torch.cat(wanted))}

    def predict(self, features: Tensor, detections: Objects) -> Objects:
        """Returns `box_masks`: (R, 1, S, S) probabilities that span each box."""
        return {"box_masks": maskrcnn_inference(self.head(features), [detections["labels"] + 1])[0]}

    def _own_logits(self, features: Tensor, classes: Tensor) -> Tensor:
        """Returns each region's (S, S) logits for its own class."""
        if getattr(self.head, "can_skip_classes", False):
            return self.head.of_classes(features, classes)
        logits = self.head(features)
        return logits[torch.arange(len(logits), device=logits.device), classes]


def _sample(masks: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Returns (R, S, S): the share of each cell of each box that its object covers, of an image's (G, H, W) masks."""
    # RoIAlign reads a mask as if pixel i were centred on i. Its centre is at i + 0.5.
    rois = torch.cat([objects[:, None].to(boxes), boxes - 0.5], 1)
    # Calls the operator, whose forward pass is deterministic. With DETERMINISTIC, torchvision's wrapper would
    # take R × S² × H × W samples in Python instead.
    return torch.ops.torchvision.roi_align(masks[:, None].to(rois), rois, 1.0, side, side, -1, False)[:, 0]


def _rasterise(points: NDArray[np.float32], boxes: NDArray[np.float32], side: int) -> NDArray[np.uint8]:
    """Returns (R, S, S): each region's polygons, (R, P, 3) as in a target, drawn on a grid that spans its box."""
    scales = side / np.maximum(boxes[:, 2:] - boxes[:, :2], _MIN_SIDE)
    places = (points[..., :2].astype(np.float64) - boxes[:, None, :2]) * scales[:, None]
    bitmaps = []
    for own, numbers in zip(places, points[..., 2], strict=True):
        parts = [own[numbers == number].ravel().tolist() for number in range(1, int(numbers.max()) + 1)]
        bitmaps.append(rle.decode(rle.from_polygons(parts, (side, side))))
    return np.stack(bitmaps)
