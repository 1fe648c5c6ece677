"""The base class of the one-stage detectors, RetinaNet and FCOS."""

from typing import Any

from torch import Tensor, nn

from framework.modeling.detectors.detector import Anchors, Detector, Objects, Pyramid
from framework.structures import ImageBatch

STRIDES = (8, 16, 32, 64, 128)


class OneStage(Detector):
    """Runs a dense head on the pyramid. A subclass inherits its losses and decoding from a torchvision model."""

    boxes_only = True
    head: nn.Module
    anchor_generator: Anchors
    compute_loss: Any
    postprocess_detections: Any

    def attach(self, pyramid: Pyramid) -> None:
        del self.transform
        super().attach(pyramid)

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None) -> Objects | list[Objects]:
        """Returns a dict of losses in training, and otherwise each image's `boxes`, `scores` and `labels`."""
        padded, maps = self.features(images)
        outputs, anchors = self.head(maps), self.anchor_generator(padded, maps)
        per_position = self.anchor_generator.num_anchors_per_location()[0]
        per_level = [per_position * each.shape[-2] * each.shape[-1] for each in maps]
        if self.training and targets is not None:
            return self._losses(targets, outputs, anchors, per_level)
        by_level = {name: list(values.split(per_level, dim=1)) for name, values in outputs.items()}
        return self.postprocess_detections(by_level, [list(each.split(per_level)) for each in anchors], images.sizes)

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of the head, which has all the classes for each anchor in turn."""
        return [row % num_classes for row in range(rows)]

    def _losses(self, targets: list[Objects], outputs: Objects, anchors: list[Tensor], per_level: list[int]) -> Objects:
        raise NotImplementedError
