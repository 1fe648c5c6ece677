"""Recognises the weight files of Detectron2 and of torchvision's detectors.

Every file of another library is shown to these, a classifier's too, so they import the rest only for their own.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framework import WEIGHT_CONVERTERS, Vocabulary, Weights

# A tensor of a ResNet, alone or in a detector, under Caffe2's or Detectron2's name.
_OF_DETECTRON2 = re.compile(r"res_conv1_bn_s|(backbone\.(bottom_up\.)?)?(stem|res2\.0)\.conv1\.norm\.weight")


@WEIGHT_CONVERTERS.register("detectron2")
def convert_detectron2(weights: Weights, file_name: str, content: Mapping[str, Any]) -> Weights | None:
    """Detectron2's detectors, and the ResNets that they start from."""
    if not any(_OF_DETECTRON2.fullmatch(str(key)) for key in weights.state):
        return None
    from . import published
    from .detectron2 import from_detectron2

    state = from_detectron2(weights.state)
    is_of_zoo = content.get("__author__") in ("Detectron2 Model Zoo", b"Detectron2 Model Zoo")
    vocabulary = published.zoo_vocabulary(state) if is_of_zoo else Vocabulary()
    return replace(weights, state=state, vocabulary=vocabulary, library="detectron2")


@WEIGHT_CONVERTERS.register("torchvision_detector")
def convert_torchvision(weights: Weights, file_name: str, content: Mapping[str, Any]) -> Weights | None:
    """torchvision's detectors with a feature pyramid."""
    if not any(str(key).startswith("backbone.fpn.inner_blocks.") for key in weights.state):
        return None
    from . import published

    return replace(
        weights,
        state=published.with_usual_epsilon(weights.state, file_name),
        vocabulary=published.torchvision_vocabulary(weights.state, file_name),
        library="torchvision",
        settings=published.torchvision_settings(weights.state),
    )
