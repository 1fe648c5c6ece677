"""Mask R-CNN's branch."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.roi_heads import maskrcnn_inference

from framework import UserError

from ...keys import ROI_BRANCHES
from ...ops.mask_targets import mask_targets
from ..detector import in_fp32
from ..parts.ground_truth import Objects
from .branches import RoiBranch
from .regions import Regions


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
        if regions.truth.is_static:
            return regions.is_foreground & regions.matched("has_mask")
        drawn = [target["masks"].flatten(1).any(1).bool() for target in regions.truth.targets]
        has_mask = pad_sequence([drawn[0].new_zeros(1), *drawn], batch_first=True)[1:]
        return regions.is_foreground & regions.pick(has_mask)

    def losses(self, features: Tensor, regions: Regions) -> Objects:
        """Returns the mean cross-entropy between each region's logits for its class, and its object's mask in it."""
        logits = self._own_logits(features, regions.pick(regions.truth.labels) + 1)
        if not len(logits):
            return {"loss_mask": logits.sum() * 0}
        targets, is_static, side = regions.truth.targets, regions.truth.is_static, logits.shape[-1]
        masks = [target.get("packed_masks" if is_static else "masks") for target in targets]
        polygons = [target.get("polygons") for target in targets] if self.from_polygons else None
        wanted = mask_targets(regions.boxes, regions.images, regions.matches, masks, polygons, side, is_static)
        # With padding the rows are left to be weighed. Without it, one mean rounds as earlier releases' did.
        reduction = "none" if is_static else "mean"
        loss = functional.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction=reduction)
        return {"loss_mask": loss.mean((1, 2)) if is_static else loss}

    def predict(self, features: Tensor, detections: Objects) -> Objects:
        """Returns `box_masks`: (R, 1, S, S) probabilities that span each box."""
        return {"box_masks": maskrcnn_inference(self.head(features), [detections["labels"] + 1])[0]}

    def _own_logits(self, features: Tensor, classes: Tensor) -> Tensor:
        """Returns each region's (S, S) logits for its own class."""
        if getattr(self.head, "can_skip_classes", False):
            return self.head.of_classes(features, classes)
        logits = self.head(features)
        return logits[torch.arange(len(logits), device=logits.device), classes]
