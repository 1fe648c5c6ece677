"""Running a model on one batch, for evaluation or for a prediction."""

from contextlib import nullcontext
from typing import Any

from torch import nn

from framework.solver.cudnn import without_autotuning
from framework.solver.precision import Precision
from framework.tasks.task import Task


def predict_batch(task: Task, model: nn.Module, images: Any, targets: Any, precision: Precision) -> tuple[Any, Any]:
    """Returns the (predictions, targets) that evaluators get, on the CPU."""
    with precision.autocast(), nullcontext() if task.has_steady_shapes(False) else without_autotuning():
        outputs = model(images) if getattr(model, "includes_forward", False) else task.forward(model, images)
    return task.postprocess(outputs, images, targets)
