"""A linear detector on a frozen backbone, by which the plan tells how easy a dataset's objects are to find."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

from framework import ImageBatch

from .feature_maps import select_feature_maps
from .parts.ground_truth import Objects

_STRIDES, _STRIDE = (8, 16, 32), 16
_PENALTY = 0.1  # of the ridge regression, on the mean square of standardised features
_SPREAD = 0.25  # of an object's sides: the deviation of the peak that marks its centre
_NEAR = 0.3  # the height of that peak from which a cell learns the object's box
_CANDIDATES, _NMS_THRESHOLD = 300, 0.3


class LinearDetector(nn.Module):
    """Finds objects of any class. For each cell, ridge regression gives its nearness to a centre, and the box."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone, self._selection = backbone, select_feature_maps(backbone, _STRIDES)

    def fit_head(self, batches: Iterable[tuple[ImageBatch, list[Objects]]], labels: Sequence[int]) -> None:
        """Fits both regressions in closed form, to batches of one image."""
        cells = [(*self._describe_cells(images), target["boxes"]) for images, (target,) in batches]
        features = torch.cat([features for features, _, _ in cells])
        targets = torch.cat([_targets(centres, boxes) for _, centres, boxes in cells])
        self._mean, self._spread = features.mean(0), features.std(0).clamp(min=1e-6)
        features, is_near = (features - self._mean) / self._spread, targets[:, 0] > _NEAR
        is_near |= ~is_near.any()
        nearness, boxes = _regress(features, targets[:, :1]), _regress(features[is_near], targets[is_near, 1:])
        self._weights = torch.cat([nearness, boxes], 1)

    def forward(self, images: ImageBatch) -> list[Objects]:
        features, centres = self._describe_cells(images)
        outputs = ((features - self._mean) / self._spread).double() @ self._weights[:-1] + self._weights[-1]
        scores, rows = outputs[:, 0].float().clamp(0, 2).div(2).topk(min(_CANDIDATES, len(outputs)))
        shifts, sides = outputs[rows, 1:3].float(), outputs[rows, 3:].float().clamp(max=10).exp()
        boxes = ops.box_convert(torch.cat([centres[rows] + shifts * sides, sides], 1), "cxcywh", "xyxy")
        kept = ops.nms(boxes, scores, _NMS_THRESHOLD)
        return [{"boxes": boxes[kept], "scores": scores[kept], "labels": torch.zeros_like(kept)}]

    def _describe_cells(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        """Returns the (cells, D) features and the (cells, 2) centres of one image."""
        height, width = images.tensors.shape[-2:]
        with torch.autocast(images.tensors.device.type, enabled=False):  # as it was fitted
            maps = self._selection.read(
                self.backbone, functional.pad(images.tensors, (0, -width % 32, 0, -height % 32))
            )
        fine, own, coarse = (each.float() for each in maps)
        maps = [
            functional.pixel_unshuffle(fine, 2),
            own,
            functional.interpolate(coarse, scale_factor=2, mode="bilinear"),
        ]
        rows, columns = ((torch.arange(side, device=own.device) + 0.5) * _STRIDE for side in own.shape[-2:])
        return torch.cat(maps, 1)[0].flatten(1).T, torch.cartesian_prod(rows, columns).flip(1)


def _targets(centres: Tensor, boxes: Tensor) -> Tensor:
    """Returns (cells, 5): the nearness to the nearest object, the shift to its centre in its sides, and their logs."""
    if not len(boxes):
        return centres.new_zeros(len(centres), 5)
    middles, sides = ops.box_convert(boxes, "xyxy", "cxcywh").split(2, 1)
    shifts, sides = middles - centres[:, None], sides.clamp(min=1)
    nearness, nearest = (shifts / (_SPREAD * sides).clamp(min=_STRIDE / 2)).square().sum(2).div(-2).exp().max(1)
    shifts = shifts[torch.arange(len(centres)), nearest] / sides[nearest]
    return torch.cat([nearness[:, None], shifts, sides[nearest].log()], 1)


def _regress(features: Tensor, targets: Tensor) -> Tensor:
    """Returns the (D + 1, outputs) weights of ridge regression. The last row is the biases."""
    mean, offset = features.mean(0), targets.mean(0)
    centred = features - mean
    moments = (centred.T @ centred).double() / len(centred) + _PENALTY * torch.eye(len(mean), device=mean.device)
    weights = torch.linalg.solve(moments, (centred.T @ (targets - offset)).double() / len(centred))
    return torch.cat([weights, (offset - mean.double() @ weights)[None]])
