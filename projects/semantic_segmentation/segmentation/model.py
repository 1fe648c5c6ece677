"""A light feature pyramid that labels pixels, on any backbone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS, UserError

from .task import IGNORED


@MODELS.register("fpn_segmenter", task="semantic_segmentation", channels_last=True)
class FpnSegmenter(nn.Module):
    """Sums the backbone's last four feature maps from the coarsest to the finest, and classifies each cell of that."""

    def __init__(self, backbone: nn.Module, num_classes: int, channels: int = 128) -> None:
        super().__init__()
        self.backbone = backbone
        self.laterals = nn.ModuleList(_block(width, channels, 1) for width in self._measure_widths())
        self.head = nn.Sequential(_block(channels, channels, 3), nn.Conv2d(channels, num_classes, 1))

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        """Takes (N, C, H, W) images. Returns the loss in training, and else (N, K, h, w) logits at the finest map."""
        *finer, merged = (lateral(each) for lateral, each in zip(self.laterals, self._maps(images), strict=True))
        for features in reversed(finer):
            merged = features + functional.interpolate(merged, features.shape[-2:], mode="bilinear")
        logits = self.head(merged)
        if not self.training or targets is None:
            return logits
        # Shrinking the labels costs far less than enlarging K maps of logits.
        labels = functional.interpolate(targets[:, None], logits.shape[-2:], mode="nearest-exact")[:, 0].long()
        losses = functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none")
        # A mean for each image, so that the loss does not depend on how a batch is split among processes.
        return {"loss_seg": (losses.sum((1, 2)) / (labels != IGNORED).sum((1, 2)).clamp(min=1)).mean()}

    def _maps(self, images: Tensor) -> list[Tensor]:
        output = getattr(self.backbone, "feature_maps", self.backbone)(images)
        return [output] if isinstance(output, Tensor) else list(output)[-4:]

    @torch.no_grad()
    def _measure_widths(self) -> list[int]:
        """Returns the channels of each feature map, from a pass that leaves BatchNorm's statistics alone."""
        first = next((layer for layer in self.backbone.modules() if isinstance(layer, nn.Conv2d)), None)
        self.backbone.eval()
        maps = self._maps(torch.zeros(1, first.in_channels if first else 3, 224, 224))
        self.backbone.train()
        if any(each.ndim != 4 for each in maps):
            raise UserError("MODEL.BACKBONE: fpn_segmenter needs (N, C, H, W) maps from `feature_maps` or `forward`.")
        return [each.shape[1] for each in maps]


def _block(in_channels: int, out_channels: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(1, out_channels), nn.ReLU())
