"""Brings what earlier releases wrote into config files and stored configs up to date."""

import copy
from collections.abc import Mapping
from typing import Any, get_args

from framework.config.keys import CpuKernel
from framework.config.values import convert, plain


def _part(name: str, **more: Any) -> dict[str, Any]:
    return {"NAME": name, "ARGS": {}, **more}


# Up to format 6, every run stored the keys that detection now declares. These were their defaults.
_ONCE_IN_CORE: dict[str, dict[str, Any]] = {
    "MODEL": {
        "NECK": _part("fpn"),
        "ANCHORS": _part("grid"),
        "RPN_HEAD": _part("rpn"),
        "RPN_MATCHER": _part("iou"),
        "RPN_SAMPLER": _part("random"),
        "RPN_BOX_CODER": _part("deltas"),
        "RPN_BOX_LOSS": _part("smooth_l1"),
        "ROI_STAGE": _part("standard"),
        "ROI_POOLER": _part("roi_align"),
        "ROI_MATCHER": _part("iou"),
        "ROI_SAMPLER": _part("random"),
        "ROI_BOX_CODER": _part("deltas"),
        "ROI_BOX_LOSS": _part("smooth_l1"),
        "ROI_BOX_HEAD": _part("two_fc"),
        "ROI_MASK_HEAD": _part("conv_mask"),
        "ROI_KEYPOINT_HEAD": _part("conv_keypoint", MIN_KEYPOINTS_PER_IMAGE=0),
        "RETINANET_HEAD": _part("retinanet_towers"),
        "RETINANET_MATCHER": _part("iou"),
        "RETINANET_BOX_CODER": _part("deltas"),
        "RETINANET_BOX_LOSS": _part("l1"),
        "FCOS_HEAD": _part("fcos_towers"),
        "FCOS_MATCHER": _part("center"),
        "FCOS_BOX_CODER": _part("distances"),
        "FCOS_BOX_LOSS": _part("giou"),
        "MASK_ON": None,
        "KEYPOINT_ON": None,
    },
    "INPUT": {"KEYPOINT_FLIP_PAIRS": None, "KEYPOINT_OFFSET": 0.0},
    "TEST": {"DETECTIONS_PER_IMAGE": None, "KEYPOINT_OKS_SIGMAS": []},
}


def without_idle_keys(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a run's config without the keys that have left the core, if all of them were at their defaults.

    So a classifier's run opens without importing the plugin that declares them now.
    """
    shorter: Any = copy.copy(stored)
    for name, defaults in _ONCE_IN_CORE.items():
        if isinstance(section := stored.get(name), dict):
            rest = shorter[name] = copy.copy(section)
            if not all(_is_default(rest.pop(key), default) for key, default in defaults.items() if key in section):
                return stored
    return shorter


def _is_default(value: Any, default: Any) -> bool:
    value = plain(value)
    return default == (default | value if isinstance(value, dict) and isinstance(default, dict) else value)


def kernels_after_winograd(kernels: bool | list[str] | None, winograd: Any) -> bool | list[str]:
    """Returns MODEL.CPU_KERNELS with that one kernel switched, as the earlier key MODEL.WINOGRAD did."""
    every = list(get_args(CpuKernel))
    was_on, is_on = every if kernels is True or kernels is None else kernels or [], convert(winograd, bool)
    switched = [kernel for kernel in every if (is_on if kernel == "winograd" else kernel in was_on)]
    return True if switched == every else switched
