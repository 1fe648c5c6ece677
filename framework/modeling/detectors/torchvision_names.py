"""From the names in the state dicts of torchvision's detectors to ours."""

import re
from collections.abc import Callable

_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # The files of its first pretrained weights are older than its present layers.
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
    (r"^(roi_heads\.mask_head)\.mask_fcn(\d)\.", lambda found: f"{found[1]}.{int(found[2]) - 1}.0."),
    (r"^backbone\.body\.", "backbone."),
    (r"^backbone\.fpn\.", "neck."),
    (r"^roi_heads\.(box|mask|keypoint)_head\.", r"roi_heads.\1.head.features."),
    (r"^roi_heads\.(box|mask|keypoint)_predictor\.", r"roi_heads.\1.head.predictor."),
]


def our_name(key: str) -> str:
    for pattern, replacement in _RULES:
        key = re.sub(pattern, replacement, key)
    return key


def our_retinanet_name(key: str) -> str:
    """The old files' towers number their ReLUs too. FCOS's towers still do, so this rule is for RetinaNet alone."""
    pattern = r"^(head\.\w+_head\.conv)\.([0246])\.(weight|bias)$"
    return re.sub(pattern, lambda found: f"{found[1]}.{int(found[2]) // 2}.0.{found[3]}", our_name(key))
