"""Faster R-CNN, Mask R-CNN and Keypoint R-CNN, which are one model with more or fewer heads."""

from torch import nn
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.rpn import RegionProposalNetwork

from framework.modeling.detectors.detector import Anchors, Detector, Maker, Objects, Pyramid, in_fp32
from framework.modeling.detectors.roi_stage import Branch, RoiStage
from framework.modeling.detectors.sizes import check_size
from framework.registry import MODELS
from framework.structures import ImageBatch


@MODELS.register("faster_rcnn", task="detection", channels_last=True, check_arg=check_size)
@MODELS.register("mask_rcnn", task="detection", channels_last=True, masks=True, check_arg=check_size)
@MODELS.register("keypoint_rcnn", task="detection", channels_last=True, keypoints=True, check_arg=check_size)
class Rcnn(Detector):
    """A two-stage detector: region proposals, then heads for boxes and optionally for masks and keypoints.

    MODEL.MASK_ON and MODEL.KEYPOINT_ON add those heads. A level's anchors are `anchor_scale` times its stride.
    `candidates` is how many proposals each level keeps before non-maximum suppression, and `proposals` how many an
    image keeps after it. Both are pairs: (in training, in testing).
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        make_neck: Maker,
        make_rpn_head: Maker,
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
    ) -> None:
        super().__init__()
        pyramid = Pyramid(backbone, make_neck, strides)
        self.attach(pyramid)
        self.rpn = RegionProposalNetwork(
            Anchors(tuple(anchor_scale * stride for stride in strides), aspect_ratios),
            in_fp32(make_rpn_head(in_channels=pyramid.channels, num_anchors=len(aspect_ratios))),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": candidates[0], "testing": candidates[1]},
            post_nms_top_n={"training": proposals[0], "testing": proposals[1]},
            nms_thresh=0.7,
        )

        def branch(make_head: Maker, pooled_size: int, outputs: int) -> Branch:
            head = make_head(in_channels=pyramid.channels, pooled_size=pooled_size, num_outputs=outputs)
            return Branch(head, pooled_size, pyramid.selection.strides)

        self.roi_heads = stage = RoiStage(
            box_roi_pool=None,
            box_head=None,
            box_predictor=None,
            fg_iou_thresh=foreground_iou,
            bg_iou_thresh=foreground_iou,
            batch_size_per_image=regions_per_image,
            positive_fraction=foreground_fraction,
            bbox_reg_weights=None,
            score_thresh=score_threshold,
            nms_thresh=nms_threshold,
            detections_per_img=detections_per_image,
        )
        stage.box = branch(make_roi_box_head, box_pooled_size, num_classes + 1)
        stage.mask = make_roi_mask_head and branch(make_roi_mask_head, mask_pooled_size, num_classes + 1)
        stage.keypoint = make_roi_keypoint_head and branch(make_roi_keypoint_head, keypoint_pooled_size, num_keypoints)

    def forward(
        self, images: ImageBatch, targets: list[Objects] | None = None, *, box_masks: bool = False
    ) -> Objects | list[Objects]:
        """Returns a dict of losses in training, and otherwise a dict of detections for each image.

        With `box_masks`, masks keep the head's small size and are not pasted into the image, where 100 can take 400 MB.
        """
        padded, pyramid = self.features(images)
        maps = {str(level): each for level, each in enumerate(pyramid)}
        proposals, losses = self.rpn(padded, maps, targets)
        if self.training and targets is not None:
            return self.roi_heads.losses(maps, proposals, images.sizes, targets) | losses
        detections = self.roi_heads.detections(maps, proposals, images.sizes)
        for found, size in zip(detections, images.sizes, strict=True):
            if "box_masks" in found and not box_masks:
                found["masks"] = paste_masks_in_image(found.pop("box_masks"), found["boxes"], size)
        return detections

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        """Returns the class of each output of a head. The background's outputs come first, as -1."""
        return [row * (num_classes + 1) // rows - 1 for row in range(rows)]
