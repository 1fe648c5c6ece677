"""Faster R-CNN, Mask R-CNN and Keypoint R-CNN, which are one model with more or fewer heads."""

from functools import partial

from torch import nn
from torchvision.models.detection.roi_heads import paste_masks_in_image

from framework.detection.models.detector import Detector, Maker, Pyramid
from framework.detection.models.parts.detection_filter import DetectionFilter
from framework.detection.models.parts.ground_truth import GroundTruth, Objects
from framework.detection.models.parts.sizes import check_size
from framework.detection.models.rcnn.roi_stage import Branch, RoiParts
from framework.detection.models.rcnn.rpn import MIN_SIDE, Rpn
from framework.registry import MODELS
from framework.structures import ImageBatch


@MODELS.register("faster_rcnn", task="detection", channels_last=True, check_arg=check_size)
@MODELS.register("mask_rcnn", task="detection", channels_last=True, masks=True, check_arg=check_size)
@MODELS.register("keypoint_rcnn", task="detection", channels_last=True, keypoints=True, check_arg=check_size)
class Rcnn(Detector):
    """A two-stage detector: region proposals, then heads for boxes and optionally for masks and keypoints.

    MODEL.MASK_ON and MODEL.KEYPOINT_ON add those heads. A level's anchors are `anchor_scale` times its stride.
    `candidates` is how many proposals each level keeps before non-maximum suppression, and `proposals` how many an
    image keeps after it. Both are pairs: (in training, in testing). A detection that lies outside its image is
    dropped before the best are chosen, as in torchvision, or without `drops_empty_first` afterwards, as in Detectron2.
    It also drops proposals under 0.001 pixels wide, which Detectron2 keeps.
    """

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

        def branch(make_head: Maker, side: int, outputs: int, **options: object) -> Branch:
            head = make_head(in_channels=pyramid.channels, pooled_size=side, num_outputs=outputs, **options)
            return Branch(head, make_roi_pooler(strides=pyramid.selection.strides, pooled_size=side))

        parts = RoiParts(
            partial(branch, make_roi_box_head, box_pooled_size, num_classes + 1),
            make_roi_mask_head and partial(branch, make_roi_mask_head, mask_pooled_size, num_classes + 1),
            make_roi_keypoint_head and partial(branch, make_roi_keypoint_head, keypoint_pooled_size, num_keypoints),
            make_roi_matcher,
            make_roi_box_coder,
            make_roi_sampler(count=regions_per_image, foreground_fraction=foreground_fraction),
            make_roi_box_loss(),
            DetectionFilter(score_threshold, nms_threshold, detections_per_image),
            foreground_iou,
            drops_empty_first,
        )
        self.roi_heads = make_roi_stage(parts=parts)

    def forward(
        self, images: ImageBatch, targets: list[Objects] | None = None, *, box_masks: bool = False
    ) -> Objects | list[Objects]:
        """Returns a dict of losses in training, and otherwise a dict of detections for each image.

        With `box_masks`, masks keep the head's small size and are not pasted into the image, where 100 can take 400 MB.
        """
        padded, pyramid = self.features(images)
        truth = GroundTruth(targets) if self.training and targets is not None else None
        proposals, losses = self.rpn(padded, pyramid, images.sizes, truth)
        maps = pyramid[: len(self._selection.strides)]
        if truth:
            return self.roi_heads.losses(maps, proposals, images.sizes, truth) | losses
        detections = self.roi_heads.detections(maps, proposals, images.sizes)
        for found, size in zip(detections, images.sizes, strict=True):
            if "box_masks" in found and not box_masks:
                found["masks"] = paste_masks_in_image(found.pop("box_masks"), found["boxes"], size)
        return detections

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of a head. The background's outputs come first, as -1."""
        return [row * (num_classes + 1) // rows - 1 for row in range(rows)]
