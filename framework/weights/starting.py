"""The weights that a new model starts from."""

from functools import cached_property

from framework.config.node import Config
from framework.weights.weight_file import Weights, read_weights


class StartingWeights:
    """Reads MODEL.WEIGHTS and MODEL.BACKBONE.WEIGHTS when they are first needed, and keeps them.

    The hold-out, the pixel statistics and the model all come from these files, so they share one of these objects.
    `model` is MODEL.WEIGHTS, if that has been read already.
    """

    def __init__(self, cfg: Config, model: Weights | None = None) -> None:
        self.model_source, self.backbone_source = cfg.MODEL.WEIGHTS, cfg.MODEL.BACKBONE.WEIGHTS
        if model:
            self.model = model

    @cached_property
    def model(self) -> Weights | None:
        return read_weights(self.model_source, "MODEL.WEIGHTS") if self.model_source else None

    @cached_property
    def backbone(self) -> Weights | None:
        return read_weights(self.backbone_source, "MODEL.BACKBONE.WEIGHTS") if self.backbone_source else None
