"""Feature distillation between detectors, by the Pearson correlation of their maps (PKD; Cao et al., 2022)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import STEPS, ImageBatch, Predictor, UserError
from framework.detection import Detector


@STEPS.register("distil_features")
class DistilFeatures:
    """Trains a detector on its own losses, and to imitate a teacher's pyramid at each stride that both have.

    `teacher` is a weight file of another run, whose family, width and classes may differ from the student's.
    """

    def __init__(
        self, device: torch.device, pixel_mean: list[float], pixel_std: list[float], teacher: Path, weight: float = 10.0
    ) -> None:
        predictor = Predictor(teacher, device=device)
        theirs = predictor.cfg.MODEL
        if not isinstance(predictor.model, Detector):
            raise UserError(f"The teacher {teacher} is no detector on a feature pyramid, such as FCOS or an R-CNN.")
        if len(theirs.PIXEL_MEAN) != len(pixel_mean):
            raise UserError(f"The teacher {teacher} takes {len(theirs.PIXEL_MEAN)} channels, not {len(pixel_mean)}.")
        mean, std, their_mean, their_std = (
            torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (pixel_mean, pixel_std, theirs.PIXEL_MEAN, theirs.PIXEL_STD)
        )
        self.scale, self.shift = std / their_std, (mean - their_mean) / their_std
        self.teacher = predictor.model.requires_grad_(False)  # which keeps it out of the checkpoints
        self.adapter: nn.Module | None = None
        self.weight = weight

    def __call__(self, model: Detector, batch: tuple[ImageBatch, Any]) -> dict[str, Tensor]:
        images, targets = batch
        losses, maps = model(images, targets, return_maps=True)
        if self.adapter is None:  # only now is the student's width known. A bias would be standardised away
            self.adapter = nn.Conv2d(model.channels, self.teacher.channels, 1, bias=False, device=maps[0].device)
        ours, theirs = dict(zip(model.strides, maps, strict=True)), self.teach(images)
        levels = [decorrelation(self.adapter(ours[stride]), theirs[stride]) for stride in ours if stride in theirs]
        if not levels:
            raise UserError(f"The student's strides, {list(ours)}, include none of the teacher's, {list(theirs)}.")
        return losses | {"loss_features": self.weight * sum(levels)}

    @torch.no_grad()
    def teach(self, images: ImageBatch) -> dict[int, Tensor]:
        """Returns the teacher's maps by their strides, for the student's images in the teacher's normalisation."""
        _, maps = self.teacher.features(ImageBatch(images.tensors * self.scale + self.shift, images.sizes))
        return dict(zip(self.teacher.strides, maps, strict=True))


def decorrelation(first: Tensor, second: Tensor) -> Tensor:
    """Returns 1 less the correlation of two (N, C, H, W) maps over their images and positions, averaged over C."""
    return functional.mse_loss(standardise(first.float()), standardise(second.float())) / 2


def standardise(maps: Tensor) -> Tensor:
    variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0, keepdim=True)
    return (maps - mean) * (variance + 1e-8).rsqrt()
