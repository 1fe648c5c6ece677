"""Running a model on one batch, for evaluation or for a prediction."""

from contextlib import nullcontext
from typing import Any

from torch import nn

from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.solver.cudnn import without_autotuning
from framework.solver.precision import Precision
from framework.tasks.task import Task


def predict_batch(task: Task, model: nn.Module, images: Any, targets: Any, precision: Precision) -> tuple[Any, Any]:
    """Returns the (predictions, targets) that evaluators get, on the CPU."""
    # A sharded model runs only if every process runs it, and a task may call it more often for one image than another.
    in_step, last = is_sharded(model), None

    def forward(inputs: Any) -> Any:
        with precision.autocast(), nullcontext() if task.has_steady_shapes(False) else without_autotuning():
            return model(inputs) if getattr(model, "includes_forward", False) else task.forward(model, inputs)

    def forward_in_step(inputs: Any) -> Any:
        nonlocal last
        comm.all_reduce_max(1)
        return forward(last := inputs)

    predicted = task.predict(forward_in_step if in_step else forward, images, targets)
    while in_step and comm.all_reduce_max(0)[0]:
        forward(last)
    return predicted
