"""Faster R-CNN, Mask R-CNN and Keypoint R-CNN, which are one model with more or fewer heads."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.roi_heads import paste_masks_in_image

from framework import MODELS, ImageBatch, ObjectField, UserError

from ..detector import Detector, Maker, Pyramid
from ..parts.class_losses import ClassLoss, cross_entropy
from ..parts.detection_filter import DetectionFilter
from ..parts.ground_truth import GroundTruth, Objects
from ..parts.sizes import check_size
from .branches import BoxBranch, RoiBranch
from .keypoint_branch import KeypointBranch
from .mask_branch import MaskBranch
from .roi_stage import RoiParts
from .rpn import MIN_SIDE, Rpn

# In `predict`, an image with fewer proposals than this for each object that was found is tried with more.
_PROPOSALS_PER_OBJECT = 10
_MORE_PROPOSALS = (2, 4, 8, 16)  # the factors that are tried
_LOWEST_SURE_SCORE = 0.3  # under a low threshold, more proposals always give more detections


@MODELS.register("faster_rcnn", task="detection", channels_last=True, check_arg=check_size)
@MODELS.register("mask_rcnn", task="detection", channels_last=True, masks=True, check_arg=check_size)
@MODELS.register("keypoint_rcnn", task="detection", channels_last=True, keypoints=True, check_arg=check_size)
class Rcnn(Detector):
    """A two-stage detector: region proposals, then heads for boxes and optionally for masks and keypoints.

    MODEL.MASK_ON and MODEL.KEYPOINT_ON add those heads, and MODEL.ROI_BRANCHES any others. A level's anchors are
    `anchor_scale` times its stride.

    `candidates` is how many proposals each level keeps before non-maximum suppression, and `proposals` how many an
    image keeps after it. Both are pairs: (in training, in testing). A detection that lies outside its image is
    dropped before the best are chosen, as in torchvision, or without `drops_empty_first` afterwards, as in Detectron2.
    It also drops proposals under 0.001 pixels wide, which Detectron2 keeps.
    """

    allows_static_shapes = True

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_anchors: Maker,
        make_rpn_head: Maker,
        make_rpn_matcher: Maker,
        make_rpn_sampler: Maker,
        make_rpn_box_coder: Maker,
        make_rpn_box_loss: Maker,
        make_roi_stage: Maker,
        make_roi_pooler: Maker,
        make_roi_matcher: Maker,
        make_roi_sampler: Maker,
        make_roi_box_coder: Maker,
        make_roi_box_loss: Maker,
        make_roi_box_head: Maker,
        make_roi_mask_head: Maker | None = None,
        make_roi_keypoint_head: Maker | None = None,
        num_keypoints: int = 0,
        strides: tuple[int, ...] = (4, 8, 16, 32, 64),
        anchor_scale: float = 8.0,
        aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        candidates: tuple[int, int] = (2000, 1000),
        proposals: tuple[int, int] = (2000, 1000),
        regions_per_image: int = 512,
        foreground_fraction: float = 0.25,
        foreground_iou: float = 0.5,
        box_pooled_size: int = 7,
        mask_pooled_size: int = 14,
        keypoint_pooled_size: int = 14,
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        detections_per_image: int = 100,
        drops_empty_first: bool = True,
        make_roi_class_loss: Maker | None = None,
        make_roi_branches: Sequence[Maker] = (),
        make_nms: Maker | None = None,
        object_fields: Mapping[str, ObjectField] | None = None,
    ) -> None:
        super().__init__()
        pyramid = Pyramid(backbone, make_neck, strides)
        self.attach(pyramid)
        anchors = make_anchors(
            strides=strides, sizes=[(anchor_scale * each,) for each in strides], aspect_ratios=aspect_ratios
        )
        self.rpn = Rpn(
            make_rpn_head(in_channels=pyramid.channels, num_anchors=anchors.num_anchors),
            anchors,
            make_rpn_matcher(foreground_iou=0.7, background_iou=0.3, keeps_best=True),
            make_rpn_sampler(count=256, foreground_fraction=0.5),
            make_rpn_box_coder(),
            make_rpn_box_loss(),
            candidates,
            proposals,
            min_side=1e-3 if drops_empty_first else MIN_SIDE,
        )

        make_pooler = partial(make_roi_pooler, strides=pyramid.selection.strides)

        def make_box_branch(**options: object) -> BoxBranch:
            shape = {"in_channels": pyramid.channels, "pooled_size": box_pooled_size, "num_outputs": num_classes + 1}
            return BoxBranch(make_roi_box_head(**shape, **options), make_pooler(pooled_size=box_pooled_size))

        def sized(make_head: Maker | None, outputs: int) -> Maker | None:
            return make_head and partial(make_head, in_channels=pyramid.channels, num_outputs=outputs)

        def make_branches(mask_targets: Any) -> list[RoiBranch]:
            mask: dict[str, Any] = {
                "make_mask_head": sized(make_roi_mask_head, num_classes + 1),
                "mask_pooled_size": mask_pooled_size,
                "mask_targets": mask_targets,
            }
            keypoint: dict[str, Any] = {
                "make_keypoint_head": sized(make_roi_keypoint_head, num_keypoints),
                "keypoint_pooled_size": keypoint_pooled_size,
            }
            makers: list[Maker] = []
            if make_roi_mask_head:
                makers.append(partial(MaskBranch, **mask))
            if make_roi_keypoint_head:
                makers.append(partial(KeypointBranch, **keypoint))
            supplied = {"in_channels": pyramid.channels, "num_classes": num_classes, **mask, **keypoint}
            makers += [partial(make, **supplied, object_fields=dict(object_fields or {})) for make in make_roi_branches]
            return [_with_pooler(make(), make_pooler) for make in makers]

        class_loss = make_roi_class_loss(num_classes=num_classes) if make_roi_class_loss else cross_entropy
        parts = RoiParts(
            make_box_branch,
            make_branches,
            make_roi_matcher,
            make_roi_box_coder,
            make_roi_sampler(count=regions_per_image, foreground_fraction=foreground_fraction),
            ClassLoss(class_loss, num_classes),
            make_roi_box_loss(),
            DetectionFilter(score_threshold, nms_threshold, detections_per_image, make_nms),
            foreground_iou,
            drops_empty_first,
        )
        self.roi_heads = make_roi_stage(parts=parts)

    def forward(
        self,
        images: ImageBatch,
        targets: list[Objects] | None = None,
        *,
        return_maps: bool = False,
        box_masks: bool = False,
    ) -> Any:
        """Returns what `Detector.forward` does.

        With `box_masks`, masks keep the head's small size and are not pasted into the image, where 100 can take 400 MB.
        """
        outputs, maps = super().forward(images, targets, return_maps=True)
        if isinstance(outputs, list) and not box_masks:
            for found, size in zip(outputs, images.sizes, strict=True):
                if "box_masks" in found:
                    found["masks"] = paste_masks_in_image(found.pop("box_masks"), found["boxes"], size)
        return (outputs, maps) if return_maps else outputs

    def losses(self, images: ImageBatch, maps: list[Tensor], truth: GroundTruth) -> Objects:
        proposals, losses = self.rpn(images.tensors, maps, images.sizes, truth)
        return self.roi_heads.losses(maps[: len(self._selection.strides)], proposals, images.sizes, truth) | losses

    def detect(self, images: ImageBatch, maps: list[Tensor]) -> list[Objects]:
        detections = self._detect(images, maps)
        if self.roi_heads.filter.unlimited_from is not None:
            for image, size in enumerate(images.sizes):
                rows = slice(image, image + 1)
                alone = ImageBatch(images.tensors[rows], [size]), [each[rows] for each in maps]
                detections[image] = self._detect_crowd(*alone, detections[image])
        return detections

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of a head. The background's outputs, if it has any, come first, as -1."""
        if rows % (num_classes + 1):
            return [row * num_classes // rows for row in range(rows)]
        return [row * (num_classes + 1) // rows - 1 for row in range(rows)]

    def _detect(self, images: ImageBatch, maps: list[Tensor], factor: int = 1) -> list[Objects]:
        proposals, _ = self.rpn(images.tensors, maps, images.sizes, None, factor)
        return self.roi_heads.detections(maps[: len(self._selection.strides)], proposals, images.sizes)

    def _detect_crowd(self, image: ImageBatch, maps: list[Tensor], found: Objects) -> Objects:
        """Returns one image's detections from more proposals, for as long as they are scarce and more find more."""
        lowest = max(self.roi_heads.filter.unlimited_from, _LOWEST_SURE_SCORE)
        usual = min(self.rpn.candidates[1], self.rpn.proposals[1])
        for factor in _MORE_PROPOSALS:
            count = int((found["scores"] >= lowest).sum())
            if count * _PROPOSALS_PER_OBJECT <= usual * factor // 2:
                break
            (more,) = self._detect(image, maps, factor)
            if (more["scores"] >= lowest).sum() <= count:
                break
            found = more
        return found


def _with_pooler(branch: object, make_pooler: Maker) -> RoiBranch:
    if not isinstance(branch, RoiBranch):
        raise UserError(f"MODEL.ROI_BRANCHES: {type(branch).__name__} has to be a subclass of RoiBranch.")
    branch.pool = make_pooler(pooled_size=branch.pooled_size)
    return branch
