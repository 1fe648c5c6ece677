"""Tells what the files of other libraries' detectors leave out: class names, and how they were built."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchvision import models
from torchvision.models import detection

from framework import Vocabulary

_COCO = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]  # by category id, with gaps
_PERSON = Vocabulary(["person"], detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1.meta["keypoint_names"])
_GAPS = ("N/A", "__background__")
# torchvision runs these with an epsilon of 0 in their frozen BatchNorm.
_WITHOUT_EPSILON = [
    f"{name}_ResNet50_FPN_Weights.COCO_V1" for name in ("FasterRCNN", "MaskRCNN", "KeypointRCNN", "RetinaNet")
]
_EPSILON = 1e-5
_RETINANET_ANCHORS = 9


def zoo_vocabulary(state: Mapping[str, Tensor]) -> Vocabulary:
    """Returns the names of a converted model of Detectron2's zoo, if it has as many outputs as one for COCO."""
    classes = [name for name in _COCO if name not in _GAPS]
    if _rows(state, "kps_score_lowres.bias") == len(_PERSON.keypoints):
        return _PERSON
    in_retinanet = _rows(state, "classification_head.cls_logits.bias") / _RETINANET_ANCHORS
    return Vocabulary(classes if len(classes) in (_rows(state, "cls_score.bias") - 1, in_retinanet) else [])


def torchvision_vocabulary(state: Mapping[str, Tensor], file_name: str) -> Vocabulary:
    """Returns the names of a torchvision detector's outputs, if it has one for each of COCO's category ids."""
    if any(_is_file_of(f"KeypointRCNN_ResNet50_FPN_Weights.{name}", file_name) for name in ("COCO_V1", "COCO_LEGACY")):
        return _PERSON
    by_id = [f"(unused {number})" if name in _GAPS else name for number, name in enumerate(_COCO)]
    if _rows(state, "box_predictor.cls_score.bias") == len(by_id):
        return Vocabulary(by_id[1:])
    anchors = _rows(state, "regression_head.bbox_reg.bias") // 4
    return Vocabulary(by_id if anchors and _rows(state, "cls_logits.bias") == anchors * len(by_id) else [])


def torchvision_settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the keys with which a built-in detector computes what the torchvision detector of `state` does."""
    settings: dict[str, Any] = {
        "MODEL.ANCHORS.ARGS": {"exact": False, "sizes_first": False},
        "MODEL.ROI_POOLER.ARGS": {"aligned": False, "samples": 2},
    }
    # Each of these tensors shows a part of the second versions, such as maskrcnn_resnet50_fpn_v2.
    signs: dict[str, dict[str, Any]] = {
        "backbone.fpn.inner_blocks.0.1.running_mean": {"MODEL.NECK.ARGS.norm": "batch"},
        "rpn.head.conv.1.0.weight": {"MODEL.RPN_HEAD.ARGS.convs": 2},
        "roi_heads.box_head.0.1.running_mean": {"MODEL.ROI_BOX_HEAD": {"NAME": "conv_fc", "ARGS": {"norm": "batch"}}},
        "roi_heads.mask_head.0.1.running_mean": {"MODEL.ROI_MASK_HEAD.ARGS.norm": "batch"},
        "head.classification_head.conv.0.1.weight": {"MODEL.RETINANET_HEAD.ARGS.norm": "group"},
    }
    signs["head.regression_head.bbox_ctrness.weight"] = {"MODEL.FCOS_HEAD.ARGS.signed": False}
    for key in signs.keys() & state.keys():
        settings |= signs[key]
    if (p6 := state.get("backbone.fpn.extra_blocks.p6.weight")) is not None and p6.shape[0] != p6.shape[1]:
        settings["MODEL.NECK.ARGS.extra"] = "backbone"
    return settings


def with_usual_epsilon(state: Mapping[str, Tensor], file_name: str) -> Mapping[str, Tensor]:
    """Rescales the BatchNorm layers of a file that torchvision runs with no epsilon, to give the same with one."""
    if not any(_is_file_of(name, file_name) for name in _WITHOUT_EPSILON):
        return state
    variances = {key.replace("running_var", "weight"): each for key, each in state.items() if "running_var" in key}
    return {**state, **{key: state[key] * ((each + _EPSILON) / each).sqrt() for key, each in variances.items()}}


def _is_file_of(weights: str, file_name: str) -> bool:
    return file_name.endswith(models.get_weight(weights).url.rpartition("/")[2])


def _rows(state: Mapping[str, Tensor], ending: str) -> int:
    return next((len(value) for key, value in state.items() if key.endswith(ending)), 0)
