"""A linear probe on DINOv2 from Hugging Face transformers, as a Visionrig model."""

from importlib.util import find_spec
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS, UserError


@MODELS.register("dinov2_probe")
class Dinov2Probe(nn.Module):
    """One linear layer on a frozen DINOv2: on its class token, and the mean of its patch tokens."""

    def __init__(self, num_classes: int, pretrained: str = "facebook/dinov2-small") -> None:
        super().__init__()
        if find_spec("transformers") is None:
            raise UserError("DINOv2 needs one more package: pip install transformers")
        from transformers import Dinov2Model

        try:
            self.encoder = Dinov2Model.from_pretrained(pretrained).requires_grad_(False)
        except (OSError, ValueError) as error:
            raise UserError(f"MODEL.ARGS.pretrained: {pretrained} cannot be loaded. {error}") from None
        self.head = nn.Linear(2 * self.encoder.config.hidden_size, num_classes)
        nn.init.zeros_(self.head.weight)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        tokens = self.encoder(images).last_hidden_state
        logits = self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        if self.training and targets is not None:
            return {"loss_cls": functional.cross_entropy(logits, targets)}
        return logits
