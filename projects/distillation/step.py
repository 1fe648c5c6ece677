"""Knowledge distillation, as a Visionrig step function."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import STEPS, Predictor, UserError


@STEPS.register("distil")
class Distil:
    """Trains a classifier on its labels and, for the share `alpha`, on a teacher's softened predictions.

    `teacher` is a weight file of another run. The student has to return its logits when it is given no targets.
    """

    def __init__(
        self,
        classes: Sequence[str],
        device: torch.device,
        pixel_mean: list[float],
        pixel_std: list[float],
        teacher: Path,
        temperature: float = 4.0,
        alpha: float = 0.5,
    ) -> None:
        if temperature <= 0 or not 0 <= alpha <= 1:
            raise UserError(f"distil takes a temperature above 0 and an alpha from 0 to 1, not {temperature}, {alpha}.")
        # The teacher is no part of the student, so it stays out of the optimizer and the checkpoints.
        self.teacher = Predictor(teacher, device=device)
        theirs = self.teacher.cfg.MODEL
        if self.teacher.task != "classification" or sorted(self.teacher.classes) != sorted(classes):
            raise UserError(f"The teacher {teacher} is no classifier of this data: it has {self.teacher.classes[:10]}.")
        if len(theirs.PIXEL_MEAN) != len(pixel_mean):
            raise UserError(f"The teacher {teacher} takes {len(theirs.PIXEL_MEAN)} channels, not {len(pixel_mean)}.")
        self.order = torch.tensor([self.teacher.classes.index(name) for name in classes], device=device)
        mean, std, their_mean, their_std = (
            torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (pixel_mean, pixel_std, theirs.PIXEL_MEAN, theirs.PIXEL_STD)
        )
        self.scale, self.shift = std / their_std, (mean - their_mean) / their_std
        self.temperature, self.alpha = temperature, alpha

    def __call__(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images).float()
        ours, theirs = ((each / self.temperature).log_softmax(1) for each in (logits, self.teach(images).float()))
        # The square keeps the gradients as large at any temperature.
        softened = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        return {
            "loss_cls": (1 - self.alpha) * functional.cross_entropy(logits, labels),
            "loss_teacher": self.alpha * softened,
        }

    @torch.no_grad()
    def teach(self, images: Tensor) -> Tensor:
        """The teacher's logits, from the student's images in its own normalisation and size."""
        images, inputs = images * self.scale + self.shift, self.teacher.cfg.INPUT
        if inputs.TEST_TRANSFORMS and images.shape[2:] != (size := (inputs.SIZE[0], inputs.SIZE[-1])):
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        return self.teacher.model(images)[:, self.order]
