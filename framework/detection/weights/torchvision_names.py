"""Maps the state-dict keys of torchvision's detectors to those of the built-in ones."""

import re
from collections.abc import Callable

_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # torchvision's oldest pretrained files name these layers differently from its current models.
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
    (r"^(roi_heads\.mask_head)\.mask_fcn(\d)\.", lambda found: f"{found[1]}.{int(found[2]) - 1}.0."),
    (r"^backbone\.body\.", "backbone."),
    (r"^backbone\.fpn\.", "neck."),
    (r"^roi_heads\.(box|mask|keypoint)_head\.", r"roi_heads.\1.head.features."),
    (r"^roi_heads\.(box|mask|keypoint)_predictor\.", r"roi_heads.\1.head.predictor."),
]


def from_torchvision(key: str) -> str:
    for pattern, replacement in _RULES:
        key = re.sub(pattern, replacement, key)
    return key


def from_torchvision_retinanet(key: str) -> str:
    """Renames a RetinaNet's key, and renumbers the towers of old files, which counted their ReLUs as FCOS's do."""
    pattern = r"^(head\.\w+_head\.conv)\.([0246])\.(weight|bias)$"
    return re.sub(pattern, lambda found: f"{found[1]}.{int(found[2]) // 2}.0.{found[3]}", from_torchvision(key))
