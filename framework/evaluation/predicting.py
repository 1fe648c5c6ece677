"""From a test batch to what evaluators get: (predictions, targets) on the CPU, for each task."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.data.inverse_transform import Frame, FramedTruth
from framework.solver.cudnn import without_autotuning
from framework.solver.precision import Precision
from framework.structures import ImageBatch, map_tensors
from framework.tasks.detection.postprocess import Detections, restored


def classify(model: nn.Module, images: Any, targets: Tensor | None, precision: Precision) -> tuple[Any, Any]:
    with precision.autocast():
        logits = model(images)
    return map_tensors(_on_host, (logits, targets))


def detect(
    model: nn.Module, images: ImageBatch, targets: list[FramedTruth], precision: Precision, num_classes: int
) -> tuple[Any, Any]:
    """Both are in the original images' pixels."""
    truths = [
        {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in target.truth.items()}
        for target in targets
    ]
    return find_objects(model, images, [each.frame for each in targets], precision, num_classes), truths


def find_objects(
    model: nn.Module, images: Any, frames: list[Frame], precision: Precision, num_classes: int
) -> list[Detections]:
    options = {"box_masks": True} if "box_masks" in inspect.signature(model.forward).parameters else {}
    with precision.autocast(), without_autotuning():
        predictions = model(images, **options)
    return restored(map_tensors(_on_host, predictions), images, frames, num_classes)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.cpu()
