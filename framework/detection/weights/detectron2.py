"""Converts the tensors of Detectron2's weight files to the names and the layout of the built-in detectors."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_NOT_WEIGHTS = re.compile(r"pixel_(mean|std)|.*anchor_generator\.cell_anchors.*|stem\.fc\..*|linear\..*")
_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# The ImageNet starts have Caffe2's names. These give Detectron2's.
_CAFFE2_RULES: list[_Rule] = [
    (r"^(res_)?conv1_", "stem.conv1_"),
    (r"^(res\d)_(\d+)_branch1_", r"\1.\2.shortcut_"),
    (r"^(res\d)_(\d+)_branch2([abc])_", lambda found: f"{found[1]}.{found[2]}.conv{'abc'.index(found[3]) + 1}_"),
    (r"_bn_s$", ".norm.weight"),
    (r"_bn_b$", ".norm.bias"),
    (r"_bn_rm$", ".norm.running_mean"),
    (r"_bn_riv$", ".norm.running_var"),
    (r"_w$", ".weight"),
]
_RULES: list[_Rule] = [
    (r"^(backbone\.(bottom_up\.)?)?stem\.", "backbone."),
    (r"^(?:backbone\.(?:bottom_up\.)?)?res(\d)\.", lambda found: f"backbone.layer{int(found[1]) - 1}."),
    (r"^(backbone\..*)conv(\d)\.norm\.", r"\1bn\2."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
    (r"^backbone\.top_block\.", "neck.extra_blocks."),
    (r"^proposal_generator\.rpn_head\.", "rpn.head."),
    (r"^rpn\.head\.conv\.conv(\d)\.", r"rpn.head.conv.\1.0."),
    (r"^rpn\.head\.conv\.(weight|bias)", r"rpn.head.conv.0.0.\1"),
    (r"^rpn\.head\.objectness_logits\.", "rpn.head.cls_logits."),
    (r"^rpn\.head\.anchor_deltas\.", "rpn.head.bbox_pred."),
    # A cascade's heads have a number each.
    (
        r"^roi_heads\.box_head\.(\d\.)?fc([12])\.",
        lambda found: f"roi_heads.box.{found[1] or ''}head.features.fc{int(found[2]) + 5}.",
    ),
    (r"^roi_heads\.box_predictor\.(\d\.|)", r"roi_heads.box.\1head.predictor."),
    (r"^roi_heads\.mask_head\.mask_fcn(\d+)\.", lambda found: f"roi_heads.mask.head.features.{int(found[1]) - 1}.0."),
    (r"^roi_heads\.mask_head\.deconv\.", "roi_heads.mask.head.predictor.conv5_mask."),
    (r"^roi_heads\.mask_head\.predictor\.", "roi_heads.mask.head.predictor.mask_fcn_logits."),
    (
        r"^roi_heads\.keypoint_head\.conv_fcn(\d+)\.",
        lambda found: f"roi_heads.keypoint.head.features.{2 * int(found[1]) - 2}.",
    ),
    (r"^roi_heads\.keypoint_head\.score_lowres\.", "roi_heads.keypoint.head.predictor.kps_score_lowres."),
    (r"^head\.cls_subnet\.(\d+)\.", lambda found: f"head.classification_head.conv.{int(found[1]) // 2}.0."),
    (r"^head\.bbox_subnet\.(\d+)\.", lambda found: f"head.regression_head.conv.{int(found[1]) // 2}.0."),
    (r"^head\.cls_score\.", "head.classification_head.cls_logits."),
    (r"^head\.bbox_pred\.", "head.regression_head.bbox_reg."),
]


def from_detectron2(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors as a built-in detector has them. A ResNet's alone are also under `backbone.`."""
    if "res_conv1_bn_s" in state:
        state = _from_caffe2(state)
    lowest = min((int(found[1]) for key in state if (found := re.match(r"backbone\.fpn_lateral(\d)", key))), default=0)

    def in_neck(found: re.Match[str]) -> str:
        return f"neck.{'inner' if found[1] == 'lateral' else 'layer'}_blocks.{int(found[2]) - lowest}.0."

    rules = [(r"^backbone\.fpn_(lateral|output)(\d)\.", in_neck), *_RULES]
    renamed = {_rename(key, rules): value for key, value in state.items() if not _NOT_WEIGHTS.fullmatch(key)}
    return _put_background_first(_add_running_statistics(renamed))


def _rename(key: str, rules: list[_Rule]) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _from_caffe2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Renames a ResNet's blobs. Detectron2 uses neither its classifier, nor its convolutions' biases, nor momenta."""
    unused = re.compile(r"(fc1000|pred)_.*|.*(?<!_bn)_b|.*_momentum")
    return {_rename(key, _CAFFE2_RULES): value for key, value in state.items() if not unused.fullmatch(key)}


def _add_running_statistics(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives neutral statistics to each BatchNorm layer that was stored as a scale and a shift alone."""
    for key, scale in list(state.items()):
        if found := re.fullmatch(r"(backbone\..*(bn\d|downsample\.1))\.weight", key):
            state.setdefault(f"{found[1]}.running_mean", torch.zeros_like(scale))
            state.setdefault(f"{found[1]}.running_var", torch.ones_like(scale))
    return state


def _put_background_first(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Moves an R-CNN's background score from the last row to the first, and gives it a box and a mask of zeros."""
    classes = max(
        (len(value) - 1 for key, value in state.items() if key.endswith("predictor.cls_score.bias")), default=0
    )
    for key, value in state.items():
        if ".predictor.cls_score." in key:
            state[key] = value.roll(1, 0)
        elif key.startswith("roi_heads.box.head.predictor.bbox_pred.") and len(value) == 4 * classes:
            state[key] = torch.cat([torch.zeros_like(value[:4]), value])
        elif ".predictor.mask_fcn_logits." in key:
            # One mask for all classes is the same as a copy of it for each.
            state[key] = torch.cat([torch.zeros_like(value[:1]), value.repeat_interleave(classes // len(value), 0)])
    return state
