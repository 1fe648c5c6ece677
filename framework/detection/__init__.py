"""Object detection's public names, which docs/extending/detectors.md describes.

Each is imported on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_MODULES = {
    ".keys": (
        *("NECKS", "HEADS", "ANCHOR_GENERATORS", "MATCHERS", "BOX_SAMPLERS", "BOX_CODERS", "BOX_LOSSES"),
        *("CLASS_LOSSES", "SUPPRESSORS", "ROI_POOLERS", "ROI_STAGES", "ROI_BRANCHES"),
    ),
    ".task": ("Detection",),
    ".evaluation.coco_evaluator": ("CocoEvaluator",),
    ".evaluation.mistakes": ("DetectorMistakes",),
    ".models.detector": ("Detector", "Pyramid"),
    ".models.one_stage.one_stage": ("OneStage",),
    ".models.parts.detection_filter": ("DetectionFilter",),
    ".models.parts.ground_truth": ("GroundTruth", "Assignment", "MatchContext", "BACKGROUND", "IGNORED"),
    ".models.parts.matchers": ("match_every_object",),
    ".models.parts.sizes": ("check_size",),
    ".models.rcnn.branches": ("RoiBranch",),
    ".models.rcnn.regions": ("Regions",),
    ".models.rcnn.roi_stage": ("RoiStage", "RoiParts"),
    ".plan": ("plan_training",),
    ".ops.boxes": ("box_area", "pairwise_iou", "clip_boxes", "grouped_nms", "take"),
    ".predict.tiles": ("merge_detections", "Piece"),
    ".predict.views": ("fuse_detections",),
}
_EXPORTS = {name: module for module, names in _MODULES.items() for name in names}
__all__ = [*_EXPORTS]

if TYPE_CHECKING:
    from .evaluation.coco_evaluator import CocoEvaluator as CocoEvaluator
    from .evaluation.mistakes import DetectorMistakes as DetectorMistakes
    from .keys import ANCHOR_GENERATORS as ANCHOR_GENERATORS
    from .keys import BOX_CODERS as BOX_CODERS
    from .keys import BOX_LOSSES as BOX_LOSSES
    from .keys import BOX_SAMPLERS as BOX_SAMPLERS
    from .keys import CLASS_LOSSES as CLASS_LOSSES
    from .keys import HEADS as HEADS
    from .keys import MATCHERS as MATCHERS
    from .keys import NECKS as NECKS
    from .keys import ROI_BRANCHES as ROI_BRANCHES
    from .keys import ROI_POOLERS as ROI_POOLERS
    from .keys import ROI_STAGES as ROI_STAGES
    from .keys import SUPPRESSORS as SUPPRESSORS
    from .models.detector import Detector as Detector
    from .models.detector import Pyramid as Pyramid
    from .models.one_stage.one_stage import OneStage as OneStage
    from .models.parts.detection_filter import DetectionFilter as DetectionFilter
    from .models.parts.ground_truth import BACKGROUND as BACKGROUND
    from .models.parts.ground_truth import IGNORED as IGNORED
    from .models.parts.ground_truth import Assignment as Assignment
    from .models.parts.ground_truth import GroundTruth as GroundTruth
    from .models.parts.ground_truth import MatchContext as MatchContext
    from .models.parts.matchers import match_every_object as match_every_object
    from .models.parts.sizes import check_size as check_size
    from .models.rcnn.branches import RoiBranch as RoiBranch
    from .models.rcnn.regions import Regions as Regions
    from .models.rcnn.roi_stage import RoiParts as RoiParts
    from .models.rcnn.roi_stage import RoiStage as RoiStage
    from .ops.boxes import box_area as box_area
    from .ops.boxes import clip_boxes as clip_boxes
    from .ops.boxes import grouped_nms as grouped_nms
    from .ops.boxes import pairwise_iou as pairwise_iou
    from .ops.boxes import take as take
    from .plan import plan_training as plan_training
    from .predict.tiles import Piece as Piece
    from .predict.tiles import merge_detections as merge_detections
    from .predict.views import fuse_detections as fuse_detections
    from .task import Detection as Detection


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
