"""FCOS (Tian et al., 2019)."""

from torch import Tensor, nn
from torch.nn import functional

from framework import MODELS

from ..detector import Maker, Pyramid
from ..parts.box_coders import DistanceCoder
from ..parts.detection_filter import DetectionFilter
from ..parts.ground_truth import Objects
from ..parts.matchers import every_object_setting
from ..parts.sizes import check_size
from .one_stage import STRIDES, OneStage


@MODELS.register("fcos", task="detection", channels_last=True, check_arg=check_size)
class Fcos(OneStage):
    """FCOS: a box from every position within `center_radius` strides of an object's centre, with no anchors."""

    allows_static_shapes = True

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_fcos_head: Maker,
        make_anchors: Maker,
        make_fcos_matcher: Maker,
        make_fcos_box_coder: Maker,
        make_fcos_box_loss: Maker,
        strides: tuple[int, ...] = STRIDES,
        center_radius: float = 1.5,
        score_threshold: float = 0.2,
        nms_threshold: float = 0.6,
        candidates: int = 1000,
        detections_per_image: int = 100,
        make_fcos_class_loss: Maker | None = None,
        make_nms: Maker | None = None,
    ) -> None:
        pyramid = Pyramid(backbone, make_neck, strides)
        # A position is an anchor of its stride's size, which is the unit of the distances.
        anchors = make_anchors(strides=strides, sizes=[(stride,) for stride in strides], aspect_ratios=(1.0,))
        super().__init__(
            pyramid,
            num_classes=num_classes,
            head=make_fcos_head(in_channels=pyramid.channels, num_anchors=anchors.num_anchors, num_outputs=num_classes),
            anchors=anchors,
            matcher=make_fcos_matcher(center_radius=center_radius),
            coder=make_fcos_box_coder(),
            box_loss=make_fcos_box_loss(),
            class_loss=make_fcos_class_loss(num_classes=num_classes) if make_fcos_class_loss else None,
            detection_filter=DetectionFilter(score_threshold, nms_threshold, detections_per_image, make_nms),
            candidates=candidates,
        )
        self._matches_every_object = bool(every_object_setting(self.matcher))

    def foreground_losses(self, outputs: Objects, anchors: Tensor, objects: Tensor) -> Objects:
        losses = super().foreground_losses(outputs, anchors, objects)
        if self._matches_every_object:
            usual, more = losses["bbox_regression"], self._narrow_losses(outputs["bbox_regression"], anchors, objects)
            usual = usual.flatten(1).sum(1) if usual.ndim > 1 else usual
            losses["bbox_regression"] = usual + (more if usual.ndim else more.sum())
        if "bbox_ctrness" not in outputs:
            return losses
        # A position outside its object has a centre-ness of 0. But an object under two strides wide may have no better
        # position, and would never be detected. There each side counts as at least half a stride away.
        before, after = DistanceCoder().encode(objects, anchors).chunk(2, 1)
        least = (before + after < 2) * (0.5 if self._matches_every_object else 0.0)
        before, after = before.maximum(least), after.maximum(least)
        centerness = (before.minimum(after) / before.maximum(after)).prod(1).sqrt()
        loss = functional.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][:, 0], centerness, reduction="none")
        return losses | {"bbox_ctrness": loss}

    def scores(self, outputs: Objects) -> Tensor:
        scores = super().scores(outputs)
        return (scores * outputs["bbox_ctrness"].sigmoid()).sqrt() if "bbox_ctrness" in outputs else scores

    def _narrow_losses(self, deltas: Tensor, anchors: Tensor, objects: Tensor) -> Tensor:
        """Returns an (R,) L1 loss for objects that are under a stride wide or high, and 0 for the others.

        Such an object barely overlaps an untrained head's box, so a loss of their IoU has next to no gradient.
        """
        strides = (anchors[:, 2] - anchors[:, 0])[:, None]
        sides = (objects[:, 2:] - objects[:, :2]) / strides
        errors = (self.coder.decode(deltas, anchors) - objects).abs() / strides
        weights = 0.5 * sides.clamp(min=1).rsqrt().repeat(1, 2)  # a line's length must not drown its width
        return (errors * weights).sum(1).where(sides.amin(1) < 1, 0)
