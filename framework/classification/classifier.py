"""The built-in classifier."""

from typing import Annotated

from torch import Tensor, nn
from torch.nn import functional

from framework import BACKBONES, MODELS, UserError


@MODELS.register("classifier", channels_last=True)
class Classifier(nn.Module):
    """A backbone, average pooling and one linear layer, trained by cross-entropy.

    The backbone gives (N, C, H, W) or, if it pools for itself, (N, C), where C is its `out_channels`.
    """

    def __init__(
        self, backbone: Annotated[nn.Module, BACKBONES], num_classes: int, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise UserError(f"MODEL.ARGS.label_smoothing is from 0 to under 1, not {label_smoothing}.")
        self.label_smoothing = label_smoothing
        channels = getattr(backbone, "out_channels", None)
        if not isinstance(channels, int):
            raise UserError(f"The backbone {type(backbone).__name__} needs `out_channels`: the width of its output.")
        self.backbone = backbone
        self.head = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        """Maps (N, C, H, W) images to (N, num_classes) logits or, in training with targets, to a dict of losses."""
        if isinstance(images, tuple):
            raise UserError("The classifier takes one view of an image. Several `views` need your own SOLVER.STEP.")
        features = self.backbone(images)
        logits = self.head(features.mean((2, 3)) if features.ndim == 4 else features)
        if self.training and targets is not None:
            return {"loss_cls": functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)}
        return logits

    def rename_weight(self, key: str) -> str:
        """Maps a key of a torchvision or timm model, or of a script's `base_model` and `classifier`, to ours."""
        layer, _, tensor = key.rpartition(".")
        if layer in (getattr(self.backbone, "head_name", None), "classifier"):
            return f"head.{tensor}"
        renamed = getattr(self.backbone, "rename_weight", lambda key: key)(key)
        return renamed if renamed.startswith("backbone.") else f"backbone.{renamed}"
